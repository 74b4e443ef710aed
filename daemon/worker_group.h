#pragma once

#include <deque>

#include "comm/control/channel.h"
#include "comm/transports/mpi/pmix_server.h"
#include "comm/transports/table.h"
#include "daemon/job_log.h"

namespace meshwright {

// The workers of one attempt on this node. One that dies or falls silent is reported as a Failure from its rank.
class WorkerGroup {
 public:
  struct Setting {
    std::string name;  // Of their PMIx world.
    wire::ConfigureT configure;
    std::vector<int> gpus;             // By worker, as CUDA numbers them.
    const PmixServer* pmix = nullptr;  // If they use MPI.
  };

  WorkerGroup(EventLoop& loop, const wire::StartJobT& spec, Setting setting, JobLog& log,
              Channel::OnMessage on_message);
  WorkerGroup(const WorkerGroup&) = delete;
  WorkerGroup& operator=(const WorkerGroup&) = delete;
  ~WorkerGroup() { kill(); }

  const std::string& name() const { return setting_.name; }
  std::vector<int> pids() const;
  // Throws unless the message's rank is here.
  void send(Message message);
  void report(wire::PulseT& pulse) const;

  // The node's part leaves as a Fence, among the workers' messages.
  void enter_fence(Bytes part, PmixServer::Release release);
  void leave_fence(const Blob& all_parts);

  // Nothing more is heard of them. It does not wait, as freeing a worker's memory can take seconds.
  void kill();
  bool are_gone();

 private:
  struct Worker {
    int rank = 0;
    std::unique_ptr<Process> process;
    OwnedChannel channel;
    OwnedChannel fences;
    std::optional<Blob> fence_part;
    std::optional<wire::RankStateT> state;  // None while its program loads.
    int64_t silent_ticks = 0;
    int64_t messages = 0;  // Sent to it.
  };

  Environment environment() const;
  void start(int device, const Descriptor& output);
  void receive(Worker& worker, Message message);
  void meet(Worker& worker, Blob part);
  void lose(Worker& worker, const std::string& how);
  void tick();

  EventLoop& loop_;
  const wire::StartJobT spec_;
  const TransportInfo& transport_;
  double timeout_;  // Seconds of silence after which a worker counts as frozen.
  Setting setting_;
  Channel::OnMessage on_message_;
  std::optional<PmixWorld> world_;
  std::deque<Worker> workers_;
  std::deque<PmixServer::Release> fences_;
  Subscription output_;
  Subscription ticks_;
};

}  // namespace meshwright
