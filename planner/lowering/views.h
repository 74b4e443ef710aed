#pragma once

#include "autoparallel/cost/cost_model.h"
#include "planner/lowering/draft.h"

namespace meshwright {

// Gives every buffer its strides, and so finds out which reshapes are views and which must copy. Adds the copies that
// make each conversion's source row-major, and each output row-major and alone in its memory. With
// `channels_last`, convolutions store their results with the channels innermost, and the ops around them keep that.
void resolve_views(Draft& draft, const CostModel& costs, bool channels_last);

}  // namespace meshwright
