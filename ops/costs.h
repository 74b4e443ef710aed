#pragma once

#include "ir/hardware.h"
#include "ir/plan.h"

namespace meshwright {

// Of the `flops` in the op's rule, those that a kernel cannot skip.
double needed_flops(const Graph& graph, const Op& op, int64_t flops);

// For the whole op on one device, leaving out the time that its operands take through memory. `flops` are its rule's.
double arithmetic_seconds(const Graph& graph, const Op& op, int64_t flops, const Rates& rates);

// The bytes that its kernel takes beyond its operands, until they have been measured.
int64_t estimate_scratch(const Plan& plan, const Op& op);

}  // namespace meshwright
