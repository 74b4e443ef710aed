#pragma once

#include "planner/memory/packing/chance.h"
#include "planner/memory/packing/problem.h"

namespace meshwright::packing {

// Lifts off the highest block and some around and under it, and tries to stack them closer to `goal`. The packing stays
// valid and gets no higher. Returns the work that it took.
int64_t repair_highest(const Problem& problem, Offsets& offsets, int64_t goal, Random& random);

}  // namespace meshwright::packing
