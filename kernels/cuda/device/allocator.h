#pragma once

#include <c10/core/Allocator.h>

#include "kernels/common/pool.h"

namespace meshwright {

// As install_allocator, for a GPU. Memory is free again for the current stream's next kernel as soon as it is released,
// so whoever lends it to another stream must hold it until the current one has waited for that.
Pool& install_cuda_allocator(c10::Device device, std::unique_ptr<Backing> memory);

// Takes over a block of that pool.
c10::DataPtr adopt_on_gpu(void* block);

}  // namespace meshwright
