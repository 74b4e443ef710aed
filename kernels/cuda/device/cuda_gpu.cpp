#include "kernels/cuda/device/cuda_gpu.h"

#include <ATen/Context.h>
#include <c10/cuda/CUDAStream.h>

#include "base/user_folders.h"
#include "kernels/cuda/device/allocator.h"
#include "kernels/cuda/device/device_memory.h"
#include "kernels/cuda/device/driver.h"

namespace meshwright {
namespace {

constexpr size_t kSlabBytes = size_t{4} << 20;
constexpr size_t kMostSlabs = 8;

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, index), "describe the GPU");
  return value;
}

cudaStream_t open_compute_stream(c10::DeviceIndex index) {
  check_cuda(cudaSetDevice(index), "open the GPU");
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool(false, index);
  c10::cuda::setCurrentCUDAStream(stream);
  return stream.stream();
}

}  // namespace

CudaGpu::CudaGpu(int index)
    : device_(c10::kCUDA, static_cast<c10::DeviceIndex>(index)),
      capability_(10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                  attribute(cudaDevAttrComputeCapabilityMinor, index)),
      multiprocessors_(attribute(cudaDevAttrMultiProcessorCount, index)),
      stream_(open_compute_stream(device_.index())),
      pool_(install_cuda_allocator(device_, reserve_device_memory(index, static_cast<cudaStream_t>(stream_)))),
      compiler_(capability_, cache_folder().empty() ? "" : cache_folder() / "kernels"),
      slabs_{allocate_on_gpu(kSlabBytes)},
      unused_(slabs_[0].get(), kSlabBytes) {}

Gpu::Function CudaGpu::load(const std::string& source) {
  if (const auto known = functions_.find(source); known != functions_.end()) return known->second;
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  check_cuda(driver().load_module(&module, compiler_.compile(source).data()), "load a kernel");
  check_cuda(driver().find_function(&function, module, "run"), "find a kernel");
  return functions_[source] = function;
}

void CudaGpu::launch(Function function, Grid grid, std::span<const int64_t> words, Queue stream) {
  void* argument = const_cast<int64_t*>(words.data());
  check_cuda(driver().launch(static_cast<CUfunction>(function), grid.blocks_x, grid.blocks_y, 1, grid.threads_x,
                             grid.threads_y, 1, 0, static_cast<CUstream>(stream), &argument, nullptr),
             "launch a kernel");
}

const int64_t* CudaGpu::table(const Slice& slice, Queue stream) {
  const int64_t*& copy = tables_[stream][slice.table()];
  if (copy != nullptr) return copy;
  const size_t bytes = std::span(slice.table()).size_bytes();
  if (bytes > unused_.size()) {
    const size_t size = std::max(bytes, kSlabBytes);
    unused_ = {slabs_.emplace_back(allocate_on_gpu(size)).get(), size};
  }
  // From pageable memory, the call has read its source by the time it returns.
  check_cuda(cudaMemcpyAsync(unused_.data(), slice.table().data(), bytes, cudaMemcpyHostToDevice,
                             static_cast<cudaStream_t>(stream)),
             "copy a table");
  return copy = reinterpret_cast<const int64_t*>(std::exchange(unused_, unused_.subspan(bytes)).data());
}

void CudaGpu::trim_tables() {
  if (slabs_.size() <= kMostSlabs) return;
  check_cuda(cudaDeviceSynchronize(), "finish its work");
  tables_.clear();
  slabs_.resize(1);
  unused_ = {slabs_[0].get(), kSlabBytes};
}

void CudaGpu::seek(int64_t key, int64_t offset) {
  at::Generator generator = at::globalContext().defaultGenerator(device_);
  generator.set_current_seed(key);
  generator.set_offset(offset);
}

std::shared_ptr<std::byte> CudaGpu::zeros(size_t bytes) {
  std::shared_ptr<std::byte> memory = allocate_on_gpu(bytes);
  check_cuda(cudaMemsetAsync(memory.get(), 0, bytes, static_cast<cudaStream_t>(stream_)), "clear memory");
  return memory;
}

}  // namespace meshwright
