#pragma once

#include "kernels/pool.h"

namespace meshwright {

// Makes ATen take all its CPU memory, for results and for its kernels' scratch, from one pool, and returns that pool.
// It lasts as long as the process, as libtorch's own statics may hold tensors.
Pool& install_allocator();

}  // namespace meshwright
