#pragma once

#include "planner/choosing/passes.h"

namespace meshwright {

struct StepPlan {
  std::vector<SegmentPlan> segments;
  TimeSpent time;
  double placing_seconds = 0;  // For bringing the inputs to where they are needed, as a share of each step.
  int64_t peak_bytes = 0;
  int64_t sent_bytes = 0;  // In a step, by the rank that sends most.
  // By stage: its peak, and whether the segment with that peak has dropped all the activations that it can.
  std::vector<std::pair<int64_t, bool>> stage_peaks;
  bool cannot_offload = false;  // Some stage was asked for more than it has.

  double seconds() const { return time.total() + placing_seconds; }
};

// Runs the passes from decisions to plans. Nothing if the schedule would make the stages wait for each other.
std::optional<StepPlan> lower(const Decisions& decisions, const Conditions& conditions,
                              const PassObserver& observe = {});

SegmentPlan lower_moves(const std::vector<Move>& moves, int ranks, bool has_collectives = false);

}  // namespace meshwright
