#pragma once

#include "planner/lowering/boxing.h"

// Loops for the stretches that widen their rows and narrow them again, as an MLP does. Each has a loop of its own, in
// which the plan's micro-batches are chunks of its rows.
namespace meshwright {

// By buffer: the forward pass's values inside such stretches. They can stay in their loop only if they are recomputed.
std::vector<bool> find_wide_values(Draft& draft, const Decisions& decisions, const CostModel& costs);

// Gives such stretches' buffers a state on the axis of time, between enter_micro_batch and leave_micro_batch ops.
// Returns the count of chunks, which is that of the draft's micro-batches if it has some, or 1 if it finds no stretch.
// Unless `any_size`, a chunk has enough rows for a fast matmul.
int chunk_stretches(Draft& draft, const Decisions& decisions, const CostModel& costs, bool any_size);

}  // namespace meshwright
