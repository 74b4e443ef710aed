#pragma once

#include "ir/graph.h"

namespace meshwright {

// Replaces each op whose definition has a decomposition. That leaves dead ops. Inputs and outputs keep their order.
void decompose(Graph& graph);

}  // namespace meshwright
