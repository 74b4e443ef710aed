#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// Lets a matmul whose results are only summed over the micro-batches add them to the accumulator itself. Views must
// have been resolved.
void accumulate_in_matmuls(Draft& draft);

}  // namespace meshwright
