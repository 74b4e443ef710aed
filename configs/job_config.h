#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "configs/settings.h"

namespace meshwright {

// One key of an entry in the `modules` section: a stage, or whether to recompute.
struct ModulePin {
  std::string glob;
  int stage = -1;
  std::string origin;
  Recompute recompute = Recompute::kAuto;

  // For messages: job.yaml:9: modules."h.[0-5]".stage
  std::string describe() const;
};

enum class DeviceKind : uint8_t { kCpu, kCuda };

// A job as the user described it. An empty optional is `auto`. docs/reference.md explains each key.
// Only the launcher needs what it adds to the Settings.
struct JobConfig : Settings {
  std::filesystem::path script;
  std::vector<std::string> args;
  std::map<std::string, std::string> env;
  bool torchrun = false;

  int nodes = 1;
  std::vector<std::string> hosts;         // Empty for a count of nodes.
  std::vector<std::string> slurm_hosts;   // Where those then lie. Empty for this machine.
  std::map<std::string, int> slurm_gpus;  // By host.
  std::vector<std::string> ssh = {"ssh"};
  std::optional<std::string> daemon_command;
  std::optional<std::string> state_dir;
  std::optional<int> devices_per_node;
  std::optional<DeviceKind> device;
  std::optional<std::string> transport;
  std::optional<int> threads_per_device;
  std::optional<std::string> interface;
  std::vector<std::string> op_libraries;  // For daemons that the launcher starts.

  std::vector<ModulePin> modules;  // In the order in which they were set.

  // Where each key was last set, such as "job.yaml:7" or "--set", for later errors to point at.
  std::map<std::string, std::string> origins;

  // A transport serves only one kind.
  std::optional<DeviceKind> wanted_device() const;
  // Unless that depends on the GPUs which the nodes have.
  std::optional<int> ranks() const;
  // "job.yaml:7: ", or nothing for a key that has not been set.
  std::string place_of(const std::string& key) const;
};

// Each throws an Error that starts with the place of the mistake.
JobConfig read_job_file(const std::filesystem::path& file);
// `value` is taken as typed, unless it is a YAML list or map in brackets.
void set_key(JobConfig& config, const std::string& key, const std::string& value, const std::string& origin);
// Checks the keys against each other, and against the number of ranks if that is given or follows from them.
void validate(const JobConfig& config, std::optional<int> ranks = std::nullopt);

// The most stages that the pinned degrees leave room for.
struct StageLimit {
  int count = 1;
  std::string reason;  // "parallel.pipeline is 2, so stages run from 0 to 1"
};
StageLimit stage_limit(const JobConfig& config, int ranks);

}  // namespace meshwright
