// What a daemon asks the driver. HOST_GPUS names the GPUs, with commas between them, and HOST_GPU_DRIVER is the
// driver's version. Daemons with the same HOST_GPU_MACHINE see the same GPUs.
#include <cuda.h>
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>
#include "tests/gpu/host/memory.h"

namespace {

std::vector<std::string> items_of(const char* variable) {
  const char* value = std::getenv(variable);
  std::istringstream text(value == nullptr ? "" : value);
  std::vector<std::string> items;
  for (std::string item; std::getline(text, item, ',');) items.push_back(item);
  return items;
}

std::vector<int> visible_gpus() {
  std::vector<int> numbers;
  for (int number = 0; number < std::ssize(items_of("HOST_GPUS")); ++number) {
    const bool hidden = std::getenv("CUDA_VISIBLE_DEVICES") != nullptr &&
                        std::ranges::count(items_of("CUDA_VISIBLE_DEVICES"), std::to_string(number)) == 0;
    if (!hidden) numbers.push_back(number);
  }
  return numbers;
}

template <class Value>
CUresult answer(Value* where, Value value) {
  *where = value;
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuInit(unsigned /*flags*/) { return visible_gpus().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, std::stoi(items_of("HOST_GPU_DRIVER").at(0))); }
CUresult cuDeviceGetCount(int* count) { return answer(count, static_cast<int>(visible_gpus().size())); }
CUresult cuDeviceGet(int* device, int index) { return answer(device, visible_gpus().at(index)); }
CUresult cuDeviceTotalMem_v2(size_t* bytes, int /*device*/) {
  return answer(bytes, meshwright::host_gpu::kMemoryBytes);
}

// Compute capability 9.0, and 4 of whatever else is counted.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, int /*device*/) {
  return answer(value, which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
                           ? 9
                           : (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 0 : 4));
}

CUresult cuDeviceGetName(char* name, int room, int device) {
  std::strncpy(name, items_of("HOST_GPUS").at(device).c_str(), room);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, int device) {
  std::strncpy(uuid->bytes, (std::to_string(device) + items_of("HOST_GPU_MACHINE").at(0)).c_str(), 16);
  return CUDA_SUCCESS;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
