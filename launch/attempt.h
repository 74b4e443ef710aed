#pragma once

#include <deque>
#include <set>

#include "launch/calibration.h"
#include "launch/fleet.h"
#include "launch/roster.h"

namespace meshwright {

// One set of workers as they meet, and as they measure the cluster.
class Attempt {
 public:
  // `calibration` is empty if the hardware is known. `on_hardware` gets it otherwise.
  Attempt(Fleet& fleet, Roster roster, std::optional<Calibration> calibration,
          std::function<void(const Hardware&, double seconds)> on_hardware)
      : fleet_(fleet),
        roster_(std::move(roster)),
        calibration_(std::move(calibration)),
        on_hardware_(std::move(on_hardware)) {}

  const Roster& roster() const { return roster_; }
  // Ignores the kinds that are none of its business.
  void receive(int node, Message message);
  // Those whose workers have not yet joined the others.
  std::vector<Endpoint> unready_nodes() const;

 private:
  void finish_fence();
  void measure();
  void take_measurement(int node, int rank, const wire::MeasuredT& measured);

  Fleet& fleet_;
  Roster roster_;
  std::map<int, std::deque<Blob>> fences_;
  std::set<int> ready_;
  std::optional<Calibration> calibration_;
  std::function<void(const Hardware&, double)> on_hardware_;
  std::optional<std::chrono::steady_clock::time_point> measuring_since_;
};

// How many of the roster's ranks share this node's machine.
int64_t ranks_beside(const Fleet& fleet, const Roster& roster, int node);

}  // namespace meshwright
