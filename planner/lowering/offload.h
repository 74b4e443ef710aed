#pragma once

#include "planner/lowering/boxing.h"

namespace meshwright {

// Keeps values in the next tier of memory between their uses, until each stage's peak has fallen by its share of
// `memory.offloaded`. An embedding table stays there altogether, and an update or a fill with results of more than
// `most_operand_bytes` streams its operands through. Returns, by stage, whether so much could not be offloaded.
//
// `successors` are by input, as in GraphInput.
std::vector<bool> offload(Draft& draft, const MemoryOptions& memory, const std::vector<int>& successors,
                          const CostModel& costs, int64_t most_operand_bytes);

}  // namespace meshwright
