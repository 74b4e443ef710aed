#pragma once

#include "autoparallel/cost_model.h"
#include "planner/draft.h"

namespace meshwright {

// Gives every buffer its strides, and so finds out which reshapes are views and which must copy. Adds the copies that
// make each conversion's source row-major, and each output row-major and alone in its memory.
void resolve_views(Draft& draft, const CostModel& costs);

}  // namespace meshwright
