#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// Takes the views that are sent to or from tables as soon as their source is there, so that many share one exchange and
// no rank waits between its tables. `serves_table` is by buffer.
void share_exchanges(Draft& draft, const std::vector<bool>& serves_table);

// Lets the tables advance side by side, and makes one op of those of their ops that are then alike: lookups, pooling,
// formulas and updates. A batch is full once its rows take `most_bytes`.
void batch_tables(Draft& draft, const std::vector<bool>& serves_table, int64_t most_bytes);

}  // namespace meshwright
