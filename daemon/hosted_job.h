#pragma once

#include <list>

#include "comm/control/metrics.h"
#include "daemon/fan_out.h"
#include "daemon/job_planner.h"
#include "daemon/leases.h"
#include "daemon/loader.h"
#include "daemon/shelf.h"
#include "daemon/worker_group.h"

namespace meshwright {

// What a job may do on a node besides computing.
struct Permissions {
  std::vector<std::string> data_roots;
  bool allows_loaders = false;
};

// This node's part of one job, from its place in the queue to its end, and the traffic between its workers, the
// launcher and the script. It lives on the event loop's thread.
class HostedJob {
 public:
  // What a daemon's jobs share.
  struct Services {
    EventLoop& loop;
    std::function<const PmixServer&()> pmix;
    TaskThread& planning;
    TaskThread& disk;
    Listener& listener;
    const std::vector<std::string>& op_libraries;
    const std::filesystem::path& folder;
  };

  HostedJob(const Services& services, const wire::ReserveT& request, Permissions permissions,
            std::shared_ptr<Channel> launcher);
  HostedJob(const HostedJob&) = delete;
  HostedJob& operator=(const HostedJob&) = delete;

  const std::optional<Lease>& lease() const { return lease_; }
  void grant(Lease lease);
  void from_launcher(const Message& message);
  // On a connection with the job's key. Returns whether the job has taken that over.
  bool from_guest(const std::shared_ptr<Channel>& channel, const Message& message);
  void enter_fence(const std::string& world, Bytes part, PmixServer::Release release);
  void fail_job(const std::string& text);
  // `done` is called later, once the workers are gone, and may destroy the job.
  void end(const std::string& state, std::function<void()> done);
  bool is_ending() const { return !ending_state_.empty(); }

  void report(wire::PulseT& pulse) const;
  wire::JobFactsT facts() const;
  void publish(Metrics& metrics) const;

 private:
  void start(const wire::StartJobT& spec);
  void halt(std::function<void()> done);
  void attach(const std::shared_ptr<Channel>& script, const wire::AttachT& request);
  void start_loader(const std::shared_ptr<Channel>& script);
  void from_worker(Message message);
  void from_script(Message message);
  void conclude_save(wire::SavedT saved, int rank);
  void tell_launcher(Message message);
  void tell_script(Message message);
  bool is_running() const { return workers_ && !halting_; }

  Services services_;
  Permissions permissions_;
  Secret key_;
  wire::JobFactsT facts_;
  JobLog log_;
  std::shared_ptr<Channel> launcher_;
  Subscription admission_;
  std::optional<Lease> lease_;
  Descriptor verdicts_;
  std::shared_ptr<Shelf> shelf_;
  std::list<std::optional<Loader>> loaders_;
  std::shared_ptr<JobPlanner> planner_;
  std::map<int, RankTotals> totals_;  // By device.
  std::string ending_state_;

  // Of the latest attempt.
  wire::StartJobT spec_;
  Settings settings_;
  std::unique_ptr<WorkerGroup> workers_;
  std::vector<int64_t> free_bytes_;  // Of each worker that is ready.
  OwnedChannel script_;
  std::optional<FanOut> fan_out_;
  std::map<int, wire::SaveT> saves_;    // By rank.
  std::map<int, Subscription> copies_;  // Of those.
  Subscription halting_;
};

}  // namespace meshwright
