#pragma once

#include "planner/blocks.h"
#include "planner/lower.h"

namespace meshwright {

// Gives every block of the stage that is no input's an offset, and the stage the size of its arena. The packing is
// compressed only if that may bring the footprint down to `room`.
Footprint lay_out_arena(Plan& plan, Stage& stage, const BlockHints& hints, const ScratchTable& scratch, int64_t room);

}  // namespace meshwright
