#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// Autograd saves values from the middle of a pointwise chain, such as the parts of a GELU, beside the chain's input.
// Working them out again inside the fused ops of the backward pass costs less than writing and reading them.
void repeat_saved_chains(Draft& draft, const std::vector<Module>& modules, Recompute pin);

}  // namespace meshwright
