#pragma once

#include "planner/draft.h"

namespace meshwright {

// A matmul of 16 bits has a wide result in case the plan adds its terms across ranks or turns, and so must copy it.
// Where only fused ops read that result, they get the kernel's own.
void narrow_results(Draft& draft);

}  // namespace meshwright
