#pragma once

#include <list>

#include "base/process.h"
#include "configs/job_config.h"
#include "launch/provision/node_connections.h"

namespace meshwright {

// The daemons of a job's nodes: those that run already, and those that are started for it, here, over ssh or by Slurm.
// The started ones end with this object, or with this process.
class Daemons {
 public:
  // Runs the loop until all have said where they listen. Throws with the errors of all that have not.
  Daemons(EventLoop& loop, const JobConfig& config, const std::filesystem::path& secret_file);
  Daemons(const Daemons&) = delete;
  Daemons& operator=(const Daemons&) = delete;
  ~Daemons();

  const std::vector<NodeAccess>& nodes() const { return nodes_; }
  // They are all children of this process.
  bool are_local() const { return local_; }
  // What proves to those that they may act as this user.
  const std::string& owner() const { return owner_; }
  // For a lost node: where a daemon may now be listening. It never waits, and starts one over ssh or by Slurm if need
  // be.
  std::optional<NodeAccess> find_again(size_t node);

 private:
  struct Started {
    std::string what;  // "the daemon on b over ssh"
    size_t node = 0;
    Command command;
    std::unique_ptr<Process> process;
    Descriptor input;
    std::string output;
    std::string errors;
    bool listens = false;
    bool ended = false;
    bool is_offered = false;  // For the job to connect to.
    Subscription reading_output;
    Subscription reading_errors;
  };

  // The secret is what its standard input gets, unless it is empty.
  void start(size_t node, std::string what, Command command, const std::string& secret);
  void hear_output(Started& daemon, std::string_view text);
  static void hear_errors(Started& daemon, std::string_view text);
  std::vector<Refusal> knock(const std::vector<size_t>& nodes);
  void use_hosts(const JobConfig& config);
  void await_announcements();

  EventLoop& loop_;
  std::vector<NodeAccess> nodes_;
  std::list<Started> started_;
  bool local_ = false;
  std::string own_secret_ = random_hex(32);  // Of those that are started elsewhere.
  std::string owner_ = random_hex(16);
};

}  // namespace meshwright
