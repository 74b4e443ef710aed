#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// Takes the views that are sent to or from tables as soon as their source is there, so that many share one exchange and
// no rank waits between its tables. `serves_table` is by buffer.
void share_exchanges(Draft& draft, const std::vector<bool>& serves_table);

// Makes one op of the forward pass's lookups in several tables. The views and transfers that bring their ids move ahead
// of it.
void join_lookups(Draft& draft);

}  // namespace meshwright
