#pragma once

#include "planner/draft.h"

namespace meshwright {

// Makes one op of each chain of pointwise ops on the same pieces. It stands where the last of them stood, and writes
// only what something else reads. With `sums`, a chain also takes in sums of its results over the same dimensions.
void fuse_chains(Draft& draft, bool sums);

// The dimensions, in order, if the op is a sum of reals that a formula could make.
std::optional<Ints> summed_dims(const Plan& plan, const Op& op);

// For each result of `Draft::fused` that in-place ops have made: the buffer that the first of them wrote over.
std::map<BufferId, BufferId> replaced_operands(const std::map<BufferId, std::vector<Compute>>& fused);

bool is_small_update(const Draft& draft, const Draft::Task& task);
// Makes one op of the updates of many small weights, if they have the same formula.
void join_small_updates(Draft& draft);

// Lets the update of a weight also write the 16-bit copy that the next step's forward pass would begin by making.
// `successors` gives for each input the output that takes its place, or -1.
void carry_casts(Draft& draft, const std::vector<int>& successors);

// Lets a matmul whose results are only summed over the turns add them to the accumulator itself. The kLeaveTurn then
// has its two operands, and a last argument that says whether the accumulator is the product's transpose. Views must
// have been resolved.
void accumulate_in_matmuls(Draft& draft);

}  // namespace meshwright
