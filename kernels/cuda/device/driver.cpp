#include "kernels/cuda/device/driver.h"

#include <dlfcn.h>

#include "base/error.h"

namespace meshwright {
namespace {

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) fail("this node has no NVIDIA driver: ", dlerror());
  auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    require(function != nullptr, "this node's NVIDIA driver is too old: it lacks ", name);
  };
  Driver calls{};
  find(calls.error_string, "cuGetErrorString");
  find(calls.load_module, "cuModuleLoadData");
  find(calls.find_function, "cuModuleGetFunction");
  find(calls.launch, "cuLaunchKernel");
  find(calls.reserve, "cuMemAddressReserve");
  find(calls.unreserve, "cuMemAddressFree");
  find(calls.create, "cuMemCreate");
  find(calls.release, "cuMemRelease");
  find(calls.map, "cuMemMap");
  find(calls.unmap, "cuMemUnmap");
  find(calls.set_access, "cuMemSetAccess");
  return calls;
}

}  // namespace

const Driver& driver() {
  static const Driver calls = open_driver();
  return calls;
}

void check_cuda(CUresult result, const char* what) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver().error_string(result, &reason);
  fail("CUDA could not ", what, ": ", reason == nullptr ? "an unknown error" : reason);
}

void check_cuda(cudaError_t result, const char* what) {
  if (result != cudaSuccess) fail("CUDA could not ", what, ": ", cudaGetErrorString(result));
}

}  // namespace meshwright
