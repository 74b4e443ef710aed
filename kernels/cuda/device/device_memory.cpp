#include "kernels/cuda/device/device_memory.h"

#include <algorithm>

#include "base/error.h"
#include "kernels/cuda/device/driver.h"

namespace meshwright {
namespace {

// It is mapped and unmapped in pieces of this size, a multiple of every GPU's page.
constexpr size_t kPieceBytes = size_t{32} << 20;

class DeviceMemory final : public Backing {
 public:
  DeviceMemory(int index, cudaStream_t stream) : stream_(stream), relay_(allocate_on_gpu(kPieceBytes)) {
    kind_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    kind_.location.id = index;
    size_t free = 0;
    check_cuda(cudaMemGetInfo(&free, &size_), "tell the size of its memory");
    size_ = size_ / kPieceBytes * kPieceBytes;
    check_cuda(driver().reserve(&base_, size_, 0, 0, 0), "reserve addresses");
  }
  ~DeviceMemory() override { driver().unreserve(base_, size_); }

  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  std::span<std::byte> range() const override { return {reinterpret_cast<std::byte*>(base_), size_}; }
  size_t unit() const override { return kPieceBytes; }

  bool commit(size_t offset, size_t bytes) override {
    for (size_t done = 0; done < bytes; done += kPieceBytes) {
      CUmemGenericAllocationHandle piece = 0;
      const CUresult result = driver().create(&piece, kPieceBytes, &kind_, 0);
      if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        unmap(offset, done);
        return false;
      }
      check_cuda(result, "allocate memory");
      check_cuda(driver().map(base_ + offset + done, kPieceBytes, 0, piece, 0), "map memory");
      check_cuda(driver().release(piece), "map memory");  // The mapping keeps it.
    }
    const CUmemAccessDesc access{kind_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check_cuda(driver().set_access(base_ + offset, bytes, &access, 1), "map memory");
    return true;
  }

  void decommit(size_t offset, size_t bytes) override {
    check_cuda(cudaStreamSynchronize(stream_), "finish its work");
    unmap(offset, bytes);
  }

  // The two ends of one copy must not overlap.
  void move_down(std::byte* to, const std::byte* from, size_t bytes) override {
    const auto distance = static_cast<size_t>(from - to);
    const size_t step = std::max(distance, kPieceBytes);
    for (size_t done = 0; done < bytes && distance > 0; done += step) {
      const size_t length = std::min(step, bytes - done);
      if (length > distance) copy(relay_.get(), from + done, length);
      copy(to + done, length > distance ? relay_.get() : from + done, length);
    }
  }

 private:
  void copy(std::byte* to, const std::byte* from, size_t bytes) const {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_), "move a tensor");
  }

  void unmap(size_t offset, size_t bytes) const {
    for (size_t done = 0; done < bytes; done += kPieceBytes) {
      check_cuda(driver().unmap(base_ + offset + done, kPieceBytes), "free memory");
    }
  }

  cudaStream_t stream_;
  std::shared_ptr<std::byte> relay_;
  CUmemAllocationProp kind_{};
  CUdeviceptr base_ = 0;
  size_t size_ = 0;
};

}  // namespace

std::unique_ptr<Backing> reserve_device_memory(int index, cudaStream_t stream) {
  return std::make_unique<DeviceMemory>(index, stream);
}

std::shared_ptr<std::byte> allocate_on_gpu(size_t bytes) {
  void* memory = nullptr;
  const cudaError_t result = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
  cudaGetLastError();  // Or ATen's next launch would take the failure for its own.
  check_cuda(result, "allocate memory");
  return {static_cast<std::byte*>(memory), cudaFree};
}

}  // namespace meshwright
