#pragma once

#include "planner/memory/packing/waiting.h"

namespace meshwright::packing {

// Builds a packing from the bottom up. A stretch of the skyline that is lower than both its neighbours takes the first
// block in `order` that lies within it. If there is none, it is given up and rises to the lower neighbour.
Offsets fill_skyline(const Problem& problem, std::span<const int> order, Waiting& waiting);

}  // namespace meshwright::packing
