#pragma once

#include "ir/graph.h"

namespace meshwright {

// A mixture of experts sorts all its tokens by expert, works on them row by row, and puts them back. Grouped matmuls
// take rows in any order, so that work is done on the rows where they lie, and the sort goes. Each token then depends
// on no other, so that the batch can be divided among ranks and micro-batches.
//
// It follows `decompose`. The graph stays as it is if a sort would still be needed, as when its order is an output.
void remove_sorts(Graph& graph);

}  // namespace meshwright
