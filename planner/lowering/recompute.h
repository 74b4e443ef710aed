#pragma once

#include "planner/lowering/boxing.h"

namespace meshwright {

// Its module's pin, or else the job's.
Recompute recompute_pin_of(const Op& op, const std::vector<Module>& modules, Recompute job_pin);

struct Shedding {
  int ops = 0;                  // That run a second time, views and conversions apart.
  std::vector<bool> exhausted;  // By stage: it could not shed as much as was asked.
};

// Drops values that the forward pass would leave to the backward pass, and makes them again just before they are used.
// It drops what the pins ask for, and then the cheapest for their size until each stage has shed its share of
// `decisions.memory`. Ops are pure and their random keys are inputs, so a second run gives the same result and changes
// no state.
Shedding recompute(Draft& draft, const Decisions& decisions, Recompute pin, const CostModel& costs);

}  // namespace meshwright
