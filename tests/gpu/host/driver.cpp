// What a worker and its PyTorch call of CUDA's driver.
#include <cuda.h>

#include <cstring>
#include <iostream>

#include "tests/gpu/host/kernel.h"
#include "tests/gpu/host/memory.h"
#include "tests/gpu/host/queues.h"

using namespace meshwright::host_gpu;

namespace {

// NOLINTNEXTLINE(performance-no-int-to-ptr)
void* address(CUdeviceptr number) { return reinterpret_cast<void*>(number); }

template <class Body>
CUresult checked(Body body) try {
  body();
  return CUDA_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the host GPU has refused it";
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

// NVRTC asks for the driver's cache.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(context);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  size_t size = 0;
  std::memcpy(&size, image, sizeof size);
  finish_all();
  const std::string_view library(static_cast<const char*>(image) + sizeof size, size);
  return checked([&] { *module = reinterpret_cast<CUmodule>(new HostKernel(library)); });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y, unsigned, unsigned threads_x,
                        unsigned threads_y, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  return checked([&] {
    const Extent grid{blocks_x, blocks_y};
    const Extent block{threads_x, threads_y};
    HostKernel::check_launch(grid, block);
    const auto* kernel = reinterpret_cast<const HostKernel*>(function);
    const auto* first = static_cast<const int64_t*>(arguments[0]);
    enqueue(stream, [=, words = std::vector(first, first + kernel->words())] { kernel->run(grid, block, words); });
    if (launches_block()) finish(stream);
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  *start = reinterpret_cast<CUdeviceptr>(reserve(bytes));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr, size_t) { return CUDA_SUCCESS; }

CUresult cuMemCreate(CUmemGenericAllocationHandle*, size_t bytes, const CUmemAllocationProp*, unsigned long long) {
  return charge(static_cast<int64_t>(bytes)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }

// New memory holds NaNs.
CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc*, size_t) {
  map(address(start), bytes);
  const Access access;
  std::memset(address(start), 0xff, bytes);
  return CUDA_SUCCESS;
}

// It does not wait for the work that uses it.
CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  unmap(address(start), bytes);
  charge(-static_cast<int64_t>(bytes));
  return CUDA_SUCCESS;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
