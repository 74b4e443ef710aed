#pragma once

#include "planner/lower.h"

namespace meshwright {

// Gives every block of the stage that is no input's an offset, and the stage the size of its arena. The packing is
// compressed only if that may bring the footprint down to `room`. `born` is as for assign_blocks.
Footprint lay_out_arena(Plan& plan, Stage& stage, const std::vector<bool>& born, const ScratchTable& scratch,
                        int64_t room);

}  // namespace meshwright
