#pragma once

#include <deque>
#include <future>
#include <memory>

#include "comm/control/channel.h"
#include "comm/control/task_thread.h"
#include "daemon/planning_service.h"
#include "daemon/pmix_server.h"

namespace meshwright {

// This node's part of one job: its workers, and the traffic between them, the launcher and the script.
// It lives on the event loop's thread, and its workers end with it.
class HostedJob : public std::enable_shared_from_this<HostedJob> {
 public:
  // What a daemon's jobs share.
  struct Services {
    EventLoop& loop;
    PmixServer& pmix;
    TaskThread& planning;
    const std::vector<std::string>& op_libraries;
  };

  HostedJob(const Services& services, const wire::StartJobT& spec, std::shared_ptr<Channel> launcher);
  HostedJob(const HostedJob&) = delete;
  HostedJob& operator=(const HostedJob&) = delete;
  ~HostedJob();

  void attach(std::shared_ptr<Channel> script);
  // Sends this node's part of a fence to the launcher, which answers with all parts.
  void enter_fence(Bytes part, PmixServer::Release release);
  void leave_fence(const Blob& all_parts);
  void measure(const wire::MeasureT& order);
  // Lets the lead begin to plan.
  void use_hardware(const wire::HardwareT& hardware);

 private:
  struct Worker {
    std::unique_ptr<Process> process;
    OwnedChannel channel;
  };

  std::string tensor_interface() const;
  Environment worker_environment() const;
  void start_worker(int rank);
  Worker* worker(int rank);
  void from_worker(Message message);
  void from_script(Message message);
  PlanningService::AskWorker way_to_worker();
  void plan(Message request);
  void deliver(PlanningService::Answer& answer);
  void tell_script(Message message);
  void fail_job(const wire::FailureT& failure, int rank);

  Services services_;
  const wire::StartJobT spec_;
  std::shared_ptr<Channel> launcher_;
  OwnedChannel script_;
  PmixWorld world_;
  std::vector<Worker> workers_;
  int ready_workers_ = 0;
  std::deque<PmixServer::Release> fences_;
  std::shared_ptr<PlanningService> planner_;               // Null until the hardware is known.
  std::shared_ptr<std::promise<wire::GaugedT>> gauged_;    // The planning thread waits for it, or for its end.
  std::optional<Message> first_request_;                   // Which waits for that.
  std::optional<std::pair<wire::FailureT, int>> failure_;  // The first, and its rank, for a script that comes late.
};

}  // namespace meshwright
