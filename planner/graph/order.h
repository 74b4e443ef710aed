#pragma once

#include "ir/graph.h"

namespace meshwright {

// Reorders the ops after a graph's last matmul-like op so that each output is finished before the next is begun.
// Optimizers apply one op to every weight and then the next, which would pass all weights through the cache each time.
Graph order_epilogue(Graph graph);

}  // namespace meshwright
