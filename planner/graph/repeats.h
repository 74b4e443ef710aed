#pragma once

#include "ir/graph.h"

namespace meshwright {

// Where a module does the same matmul, convolution or reduction twice in quick succession, the second's readers take
// the first's result. That leaves dead ops. The graph's outputs stay apart, and so do pointwise ops, which cost less to
// fuse twice than to store.
void merge_repeats(Graph& graph);

}  // namespace meshwright
