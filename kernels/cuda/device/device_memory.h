#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/backing.h"

namespace meshwright {

// A range of addresses as large as the GPU's memory, which is mapped into it piece by piece. Blocks move on `stream`.
std::unique_ptr<Backing> reserve_device_memory(int index, cudaStream_t stream);

// Outside any pool. Freeing it waits for every stream.
std::shared_ptr<std::byte> allocate_on_gpu(size_t bytes);

}  // namespace meshwright
