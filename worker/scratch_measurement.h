#pragma once

#include "kernels/common/kernel.h"
#include "kernels/common/pool.h"

namespace meshwright {

// The numbers that arrive with each run do not change what a kernel needs. Gives stand-ins, and points the op at them.
std::vector<Scalar> with_ones_for_scalars(Op& op);

// Runs each op of the plan's one stage on zeros, as its first rank would in the first micro-batch, and gives the
// scratch memory that it took from the pool, as a MeasureScratch does. The op's operands count towards `memory_limit`,
// which replaces the pool's own. The pool's peak stays as it was.
std::vector<int64_t> measure_scratch(const Plan& plan, const Target& target, Pool& pool, int64_t memory_limit);

}  // namespace meshwright
