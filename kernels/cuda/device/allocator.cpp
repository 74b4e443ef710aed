#include "kernels/cuda/device/allocator.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "kernels/common/allocator.h"
#include "kernels/cuda/device/driver.h"

namespace meshwright {
namespace {

void give_back_to_gpu(void* block);

// The base class only supplies the many calls that a worker never makes.
class CudaPoolAllocator final : public torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator {
 public:
  CudaPoolAllocator(c10::Device where, std::unique_ptr<Backing> memory)
      : CUDAPluggableAllocator({}, {}), device(where), pool(std::move(memory)) {}

  c10::DataPtr allocate(size_t bytes) override { return adopt_on_gpu(raw_alloc(bytes)); }
  c10::DeleterFnPtr raw_deleter() const override { return give_back_to_gpu; }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t) override { return raw_alloc(bytes); }
  void raw_delete(void* block) override { give_back_to_gpu(block); }

  void* raw_alloc(size_t bytes) override {
    if (bytes == 0) return nullptr;
    if (void* place = take_place(bytes)) return place;
    if (pooled) return WorkspaceBound::allocate(pool, bytes);
    void* lasting = nullptr;
    check_cuda(cudaMalloc(&lasting, bytes), "allocate a workspace");
    return lasting;
  }

  // ATen asks this before it times cuDNN's algorithms.
  void cacheInfo(c10::DeviceIndex, size_t* largest) override { *largest = kLargestWorkspace; }

  c10::Device device;
  Pool pool;
  bool pooled = false;
};

CudaPoolAllocator* installed_allocator = nullptr;

void give_back_to_gpu(void* block) {
  if (block == nullptr || return_place(block)) return;
  installed_allocator->pool.contains(block) ? installed_allocator->pool.release(block) : void(cudaFree(block));
}

}  // namespace

Pool& install_cuda_allocator(c10::Device device, std::unique_ptr<Backing> memory) {
  installed_allocator = new CudaPoolAllocator(device, std::move(memory));
  c10::cuda::CUDACachingAllocator::allocator = installed_allocator;
  c10::SetAllocator(c10::kCUDA, installed_allocator, UINT8_MAX);
  at::globalContext().lazyInitDevice(c10::kCUDA);
  // cuBLAS's workspaces are kept for good. In the pool they could never move, and so would stand in the arena's way.
  at::cuda::getCurrentCUDABlasHandle();
  at::cuda::getCUDABlasLtWorkspace();
  installed_allocator->pooled = true;
  return installed_allocator->pool;
}

c10::DataPtr adopt_on_gpu(void* block) { return {block, block, give_back_to_gpu, installed_allocator->device}; }

}  // namespace meshwright
