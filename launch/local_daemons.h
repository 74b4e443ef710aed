#pragma once

#include <list>
#include <vector>

#include "comm/control/endpoint.h"
#include "comm/control/process.h"
#include "configs/job_config.h"

namespace meshwright {

// Daemons on free loopback ports of this machine. They end with this object, or with this process.
class LocalDaemons {
 public:
  LocalDaemons(int count, const std::filesystem::path& secret_file, const JobConfig& config);
  LocalDaemons(const LocalDaemons&) = delete;
  LocalDaemons& operator=(const LocalDaemons&) = delete;
  ~LocalDaemons();

  const std::vector<Endpoint>& endpoints() const { return endpoints_; }

 private:
  std::list<Process> processes_;
  std::vector<Endpoint> endpoints_;
};

}  // namespace meshwright
