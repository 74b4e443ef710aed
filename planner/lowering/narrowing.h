#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// A matmul of 16 bits has a wide result in case the plan adds its terms across ranks or micro-batches, and so must copy
// it. Where only fused ops read that result, they get the kernel's own.
void narrow_results(Draft& draft);

}  // namespace meshwright
