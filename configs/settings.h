#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/pins.h"

namespace meshwright {

class Reading;

// Times are in seconds.
struct RecoveryConfig {
  double timeout = 15;
  std::optional<double> stall_timeout;
  std::optional<double> snapshot_every;
  int max_restarts = 3;
  int spare_nodes = 0;
  int64_t journal_limit = int64_t{4} << 30;
};

// Under `meshwright plan` nothing runs, and the script ends once its plan has been printed.
enum class Purpose : uint8_t { kRun, kPrintSummary, kPrintDetails };

// The settings that other processes than the launcher need. It resolves them once, and the script, the daemons and the
// workers each get all of them. A new one is a member here and a row in settings.cpp.
struct Settings {
  Pins pins;
  std::optional<int64_t> saved_activation_bytes;  // For each rank.
  std::optional<int64_t> host_bytes;              // What each GPU may offload to host memory.
  bool tuned_kernels = true;
  int64_t cached_ops = 100'000;
  bool loads_on_nodes = false;
  RecoveryConfig recovery;

  // From the command line.
  Purpose purpose = Purpose::kRun;
  bool traces = false;
  bool wants_page = false;
  bool dumps_passes = false;

  bool computes() const { return purpose == Purpose::kRun; }

  // Those of a job file.
  static std::vector<std::string> keys();
  void set(const std::string& key, const Reading& value);
  // As JSON.
  std::string text() const;
  static Settings parse(const std::string& text);
};

}  // namespace meshwright
