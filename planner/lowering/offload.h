#pragma once

#include "planner/lowering/boxing.h"

namespace meshwright {

// Keeps values in the next tier of memory between their uses, until each stage's peak has fallen by its share of
// `memory.offloaded`. An embedding table stays there altogether, and a pointwise op that would fill the device by
// itself streams its operands through. Returns, by stage, whether so much could not be offloaded.
//
// `successors` are by input, as in GraphInput. With `any_size`, small ops stream too.
std::vector<bool> offload(Draft& draft, const MemoryOptions& memory, const std::vector<int>& successors,
                          const CostModel& costs, bool any_size);

}  // namespace meshwright
