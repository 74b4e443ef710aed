#pragma once

#include "autoparallel/search.h"
#include "ir/plan.h"

namespace meshwright {

// Gives every op its operands in the layouts of its signature. The result is the program that all ranks share: its ops
// still have the sizes of whole values, each conversion stands alone right before its first use, and nothing waits.
// The n-th Compute is the graph's n-th op.
Program insert_boxing(const Graph& graph, const Strategy& strategy, const Placements& placements,
                      const CostModel& costs);

}  // namespace meshwright
