#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// Makes one op of each chain of pointwise ops on the same pieces. It stands where the last of them stood, and writes
// only what something else reads. A chain also takes in sums of its results over the same dimensions.
void fuse_chains(Draft& draft);

// The dimensions, in order, if the op is a sum of reals that a formula could make.
std::optional<Ints> summed_dims(const Plan& plan, const Op& op);

// For each result of `Draft::fused` that in-place ops have made: the buffer that the first of them wrote over.
std::map<BufferId, BufferId> replaced_operands(const std::map<BufferId, std::vector<Compute>>& fused);

}  // namespace meshwright
