#pragma once

#include <map>
#include <memory>

#include "daemon/gpus.h"
#include "daemon/hosted_job.h"

namespace meshwright {

// Accepts launchers and scripts, and hosts a job for as long as its launcher stays connected.
class Daemon {
 public:
  Daemon(EventLoop& loop, const Endpoint& endpoint, const Secret& secret, std::vector<std::string> op_libraries);

  Endpoint endpoint() const { return listener_.endpoint(); }

 private:
  void accept(const std::shared_ptr<Channel>& channel);
  // `job` is the one that this connection has started, if any.
  void handle(const std::shared_ptr<Channel>& channel, std::string& job, const Message& message);
  HostedJob& find(const std::string& job) const;

  EventLoop& loop_;
  std::vector<std::string> op_libraries_;
  Gpus gpus_;
  Listener listener_;
  PmixServer pmix_;
  TaskThread planning_;
  std::map<std::string, std::shared_ptr<HostedJob>> jobs_;
};

}  // namespace meshwright
