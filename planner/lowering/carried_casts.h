#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// Lets the update of a weight also write the 16-bit copy that the next step's forward pass would begin by making. The
// copy of a weight that the plan does not change becomes an input, which the workers keep from run to run.
// `successors` gives for each input the output that takes its place, or -1.
void carry_casts(Draft& draft, const std::vector<int>& successors);

}  // namespace meshwright
