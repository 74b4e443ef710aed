#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ir/pins.h"

namespace meshwright {

// A job as the user described it. An empty optional is `auto`. docs/reference.md explains each key.
struct JobConfig {
  std::filesystem::path script;
  std::vector<std::string> args;
  std::map<std::string, std::string> env;

  int nodes = 1;
  std::vector<std::string> hosts;  // Empty for daemons that the launcher starts itself.
  int devices_per_node = 1;
  std::optional<int> threads_per_device;
  std::optional<std::string> interface;

  Pins pins;
  std::optional<int64_t> saved_activation_bytes;
  bool tuned_kernels = true;

  // Where each key was last set, such as "job.yaml:7" or "--set", for later errors to point at.
  std::map<std::string, std::string> origins;

  int ranks() const { return nodes * devices_per_node; }
};

// Each throws an Error that starts with the place of the mistake.
JobConfig read_job_file(const std::filesystem::path& file);
// `value` is taken as typed, unless it is a YAML list or map in brackets.
void set_key(JobConfig& config, const std::string& key, const std::string& value, const std::string& origin);
// Checks the keys against each other.
void validate(const JobConfig& config);

}  // namespace meshwright
