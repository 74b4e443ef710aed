#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/error.h"
#include "client/dispatch/ticket.h"
#include "comm/control/endpoint.h"
#include "configs/job_config.h"
#include "ir/hardware.h"

namespace meshwright {

constexpr int kUsageError = 2;  // The exit code.

// A mistake in the job's keys that shows only once its nodes are known.
class UsageError : public Error {
 public:
  using Error::Error;
};

// A `meshwright launch` or `meshwright plan` command line, read.
struct LaunchRequest {
  JobConfig config;
  std::string module;  // Run with -m, in place of the config's script.
  std::filesystem::path secret_file;
  std::filesystem::path report_file;
  std::filesystem::path trace_file;
  std::filesystem::path page_file;
  std::filesystem::path dump_folder;
  std::optional<Endpoint> metrics;
  bool show_plan = false;
  bool held = false;  // For `mw.init`: the parent process is the script.
  // Each flag that is in effect, with its value, so that `mw.init` can tell whether it asks for anything else.
  std::vector<std::pair<std::string, std::string>> options;
  std::optional<Hardware> cluster;  // A described one, to plan for in place of the job's own.
  std::optional<Hardware> rates;    // Of the job's own cluster, in place of measuring it.

  // For `meshwright status`. It leaves out the arguments, which may hold secrets.
  std::string title() const { return held ? "mw.init" : (module.empty() ? config.script.string() : "-m " + module); }
};

// Runs the script on its nodes. Returns its exit code, or 1 if it ended well but the job did not.
int launch(const LaunchRequest& request);

}  // namespace meshwright
