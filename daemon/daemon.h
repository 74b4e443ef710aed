#pragma once

#include <list>

#include "daemon/hosted_job.h"
#include "daemon/prober.h"

namespace meshwright {

// Accepts launchers, scripts and other daemons, and hosts a job for as long as its launcher stays connected and speaks.
class Daemon {
 public:
  // Every worker of a large job may read from this node.
  static constexpr size_t kMostConnections = 16384;
  static constexpr size_t kMostEndedJobs = 50;

  struct Options {
    Endpoint endpoint;
    Secret secret;
    std::vector<std::string> op_libraries;
    std::filesystem::path state_dir;
    Permissions permissions;
    std::string owner;         // A launcher that gives it may do all that this daemon's user may.
    bool serves_once = false;  // It stops the loop when its first launcher has gone, or if none comes.
    std::function<void()> release_memory = [] {};  // Gives the system back what a job has freed.
  };

  Daemon(EventLoop& loop, Options options);

  Endpoint endpoint() const { return listener_.endpoint(); }
  void publish(Metrics& metrics) const;

 private:
  struct Client {
    std::shared_ptr<Channel> channel;
    std::string job;  // The one that it owns, if any.
    bool greeted = false;
    double patience = 0;
    int64_t silent_ticks = 0;
    std::unique_ptr<Prober> prober;
  };
  using Clients = std::list<Client>;

  void accept(const std::shared_ptr<Channel>& channel);
  void drop(Clients::iterator client, const std::string& why);
  void tick();
  void handle(Client& client, const Message& message);
  void greet(Client& client, const wire::HelloT& greeting) const;
  void reserve(Client& client, const wire::ReserveT& request);
  void probe(Client& client, const Message& message);
  void end_job(const std::string& job, const std::string& state, std::function<void()> done = {});
  void grant_leases();
  const PmixServer& pmix();
  // With the log of the one named, or else all without theirs.
  Message list_jobs(const std::optional<std::string>& job) const;
  HostedJob* find(const std::string& job) const;

  EventLoop& loop_;
  Options options_;
  std::string id_ = random_hex(8);
  Leases leases_;
  Listener listener_;
  StateFolder folder_;
  std::optional<PmixServer> pmix_;  // From the first job that needs it.
  TaskThread planning_;
  TaskThread disk_;
  std::map<std::string, std::unique_ptr<HostedJob>> jobs_;
  std::deque<wire::JobFactsT> ended_;
  int64_t jobs_served_ = 0;
  Clients clients_;
  int64_t lonely_ticks_ = 0;
  Subscription ticks_;
};

}  // namespace meshwright
