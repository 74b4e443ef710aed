#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// A normalisation under autocast widens its input, centres it, and reads both several times with sums in between. This
// gives each of those readers a cast and a difference of its own to fuse with, so that only the 16-bit value is stored.
void repeat_widenings(Draft& draft);

}  // namespace meshwright
