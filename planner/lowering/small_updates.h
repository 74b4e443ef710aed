#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

bool is_small_update(const Draft& draft, const Draft::Task& task);
// Makes one op of the updates of many small weights, if they have the same formula.
void join_small_updates(Draft& draft);

}  // namespace meshwright
