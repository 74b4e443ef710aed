#pragma once

#include "ir/graph.h"

namespace meshwright {

// Replaces the ops that hide a sum (means, variances, norms, mean losses, log_softmax, a convolution's gradients) by
// ops that show it, so that their rules can split it. Empty parts of a cat are dropped, and repeats merged. Inputs,
// outputs and their numbers stay as they are.
Graph rewrite(const Graph& graph);

}  // namespace meshwright
