#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace meshwright {

// The calls that CUDA's runtime lacks. They are looked up when first needed, so that a program loads without a driver.
struct Driver {
  decltype(&cuGetErrorString) error_string;
  decltype(&cuModuleLoadData) load_module;
  decltype(&cuModuleGetFunction) find_function;
  decltype(&cuLaunchKernel) launch;
  decltype(&cuMemAddressReserve) reserve;
  decltype(&cuMemAddressFree) unreserve;
  decltype(&cuMemCreate) create;
  decltype(&cuMemRelease) release;
  decltype(&cuMemMap) map;
  decltype(&cuMemUnmap) unmap;
  decltype(&cuMemSetAccess) set_access;
};
const Driver& driver();

// Each throws "CUDA could not `what`", with the reason.
void check_cuda(CUresult result, const char* what);
void check_cuda(cudaError_t result, const char* what);

}  // namespace meshwright
