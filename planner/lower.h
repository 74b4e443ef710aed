#pragma once

#include "planner/boxing.h"
#include "planner/forecast.h"
#include "planner/scratch.h"

namespace meshwright {

// What a plan is made for.
struct Conditions {
  Hardware hardware;  // Its memory is the limit.
  Pins pins;
  std::vector<int64_t> held_bytes;  // By rank, or empty: what the script holds there and the step does not use.
  const ScratchTable* scratch = nullptr;

  // A little is left over, so that a script which keeps a few more small values each step needs no new plan for them.
  int64_t usable_bytes() const {
    return hardware.memory_bytes - std::min<int64_t>(hardware.memory_bytes / 1024, 1 << 20);
  }
  int64_t held_on(const Mesh& mesh) const;
};

// What one stage's ranks hold while a segment runs.
struct Footprint {
  int64_t own = 0;                // The inputs, the arena and the kernels' scratch.
  int64_t others = 0;             // What the script and the step's other segments hold meanwhile.
  std::vector<bool> at_peak;      // By block: it is in use when the arena is fullest.
  std::vector<int64_t> in_arena;  // By instruction: the bytes in use.

  int64_t total() const { return own + others; }
};

// One segment's plan, and where it needs and leaves its values.
struct SegmentPlan {
  Plan plan;
  std::vector<Placement> inputs;
  std::vector<Placement> outputs;
  Forecast forecast;
  std::vector<Footprint> footprints;  // By stage.
  int recomputed_ops = 0;
  // As in the draft.
  std::vector<ValueId> values;
  std::map<BufferId, std::vector<Compute>> fused;

  int64_t peak_bytes() const;
};

struct StepPlan {
  std::vector<SegmentPlan> segments;
  TimeSpent time;
  double placing_seconds = 0;  // For bringing the inputs to where they are needed, as a share of each step.
  int64_t peak_bytes = 0;
  int64_t sent_bytes = 0;  // In a step, by the rank that sends most.
  // By stage: its peak, and whether the segment with that peak has dropped all the activations that it can.
  std::vector<std::pair<int64_t, bool>> stage_peaks;

  double seconds() const { return time.total() + placing_seconds; }
};

// Runs the passes from decisions to plans. Nothing if the schedule would make the stages wait for each other.
std::optional<StepPlan> lower(const Decisions& decisions, const Conditions& conditions);

SegmentPlan lower_moves(const std::vector<Move>& moves, int ranks, bool has_collectives = false);

}  // namespace meshwright
