#pragma once

#include "ir/graph.h"

namespace meshwright {

// Autocast computes a gradient in 16 bits, and then casts it to the type of its tensor. This moves each such cast up to
// the op that sums, which then gives wide results. So no plan can add the terms of ranks or micro-batches in 16 bits.
void widen_gradients(Graph& graph);

}  // namespace meshwright
