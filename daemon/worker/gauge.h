#pragma once

#include "ir/plan.h"
#include "kernels/pool.h"

namespace meshwright {

// Runs each op of the plan's one stage on zeros, as its first rank would in the first turn, and gives the scratch
// memory that it took from the pool. -1 for an op that refuses zeros. The pool's peak stays as it was.
std::vector<int64_t> gauge_scratch(const Plan& plan, bool tuned_kernels, Pool& pool);

}  // namespace meshwright
