#pragma once

#include <filesystem>

#include "configs/job_config.h"

// The commands that look at daemons and their jobs. Each prints to standard output, and returns its exit code.
namespace meshwright {

struct AdminRequest {
  JobConfig config;  // For its nodes.
  std::filesystem::path secret_file;
  std::string job;  // Its id, or the start of that.
  bool json = false;
  bool patches = false;  // For `doctor`.
};

int show_status(const AdminRequest& request);
// Of the newest job, if none is named.
int show_logs(const AdminRequest& request);
int cancel_job(const AdminRequest& request);
// Starts daemons where `launch` would.
int examine_cluster(const AdminRequest& request);

}  // namespace meshwright
