#pragma once

#include "planner/choosing/forecast.h"
#include "planner/memory/arena.h"

namespace meshwright {

// What a plan is made for.
struct Conditions {
  Hardware hardware;  // Its memory is the limit.
  Pins pins;
  std::vector<int64_t> held_bytes;  // By rank, or empty: what the script holds there and the step does not use.
  const ScratchTable* scratch = nullptr;
  bool sizes_vary = false;  // The plan is for the upper bound of a range.

  // A little is left over, so that a script which keeps a few more small values each step needs no new plan for them.
  int64_t usable_bytes() const {
    return hardware.memory_bytes - std::min<int64_t>(hardware.memory_bytes / 1024, 1 << 20);
  }
  // Nothing if the workers may offload it.
  int64_t held_on(const Mesh& mesh) const;
  // The bytes that may be on their way from the next tier of memory, and as many on their way there.
  int64_t tier_window() const { return hardware.memory_bytes / 16; }
};

// One segment's plan, and where it needs and leaves its values.
struct SegmentPlan {
  Plan plan;
  std::vector<Placement> inputs;
  std::vector<Placement> outputs;
  Forecast forecast;
  std::vector<Footprint> footprints;  // By stage.
  int recomputed_ops = 0;
  int chunks = 1;  // Of the stretches that have loops of their own.
  // As in the draft.
  std::vector<ValueId> values;
  std::map<BufferId, std::vector<Compute>> fused;

  int64_t peak_bytes() const;
};

}  // namespace meshwright
