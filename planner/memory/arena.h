#pragma once

#include "planner/memory/blocks.h"
#include "planner/memory/scratch.h"

namespace meshwright {

// What one stage's ranks hold while a segment runs.
struct Footprint {
  int64_t own = 0;                // The inputs, the arena and the kernels' scratch.
  int64_t others = 0;             // What the script and the step's other segments hold meanwhile.
  std::vector<bool> at_peak;      // By block: it is in use when the arena is fullest.
  std::vector<int64_t> in_arena;  // By instruction: the bytes in use.

  int64_t total() const { return own + others; }
};

// Gives every block of the stage that is no input's an offset, and the stage the size of its arena. The packing is
// compressed only if that may bring the footprint down to `room`.
Footprint lay_out_arena(Plan& plan, Stage& stage, const BlockHints& hints, const ScratchTable& scratch, int64_t room);

}  // namespace meshwright
