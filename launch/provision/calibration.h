#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "ir/hardware.h"

namespace meshwright {

// Keeps a cluster's measurements from one job to the next, as a cluster file in the user's cache.
//
// A real network can change while its hosts stay the same, so its speed is checked again in each job, which is quick.
class Calibration {
 public:
  // `identity` is all that the measurements depend on. `now` has the counts, and the memory that is free today.
  Calibration(const std::string& identity, const Hardware& now, bool loopback);

  // Nothing until the workers have measured what is missing.
  std::optional<Hardware> known() const { return trusted_ ? cached_ : std::nullopt; }
  bool checks_links_only() const { return cached_.has_value(); }
  // Takes one rank's figures. True once all have answered; if nothing is known even then, they must measure again.
  // `calm` is the part of its fair share of the cores that the rank got.
  bool add(int rank, const Hardware& measured, double calm);
  // The next job measures afresh.
  void discard() const;

 private:
  void note_rates();
  bool has_laggard() const;
  Hardware slowest() const;
  void save() const;

  std::filesystem::path file_;
  Hardware now_;
  bool loopback_;
  std::optional<Hardware> cached_;
  bool trusted_ = false;
  std::vector<Hardware> answers_;  // By rank.
  int answered_ = 0;
  double calm_ = 0;          // Their mean.
  std::vector<Rates> best_;  // By node, over the rounds so far.
};

// Round figures for a cluster of these counts, in place of measurements.
Hardware typical_hardware(Hardware counts, bool has_gpus);

}  // namespace meshwright
