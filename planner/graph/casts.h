#pragma once

#include "ir/graph.h"

namespace meshwright {

// Puts a reshape on the 16-bit side of the cast next to it. The cast can then fuse with the op on its wide side, whose
// value is never stored.
void reshape_in_16_bits(Graph& graph);

}  // namespace meshwright
