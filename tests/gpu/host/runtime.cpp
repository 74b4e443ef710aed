// What a worker and its PyTorch call of CUDA's runtime and of cuBLAS. With HOST_GPU_LOSES_WAITS set, no stream waits
// for another.
#include <cublas_v2.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>

#include "tests/gpu/host/memory.h"
#include "tests/gpu/host/queues.h"

using namespace meshwright::host_gpu;

// NOLINTNEXTLINE(readability-identifier-naming)
struct CUevent_st {
  using Clock = std::chrono::steady_clock;

  Ticket ticket;
  std::shared_ptr<Clock::time_point> time;
};

namespace {

template <class Value>
cudaError_t give(Value* where, std::type_identity_t<Value> value) {
  if (where != nullptr) *where = value;
  return cudaSuccess;
}

int current_device = 0;

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return static_cast<cudaError_t>(cuDeviceGetCount(count)); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }
cudaError_t cudaSetDevice(int device) { return give(&current_device, device); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  return static_cast<cudaError_t>(cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(which), device));
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  cudaDeviceGetAttribute(&properties->major, cudaDevAttrComputeCapabilityMajor, device);
  return cudaDeviceGetAttribute(&properties->multiProcessorCount, cudaDevAttrMultiProcessorCount, device);
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  // PyTorch insists on many that it will not call.
  constexpr auto kRefusal = +[] { return CUDA_ERROR_NOT_SUPPORTED; };
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(kRefusal);
  return give(result, cudaDriverEntryPointSuccess);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_bytes();
  return give(total, kMemoryBytes);
}
cudaError_t cudaMalloc(void** start, size_t bytes) {
  if (!charge(static_cast<int64_t>(bytes))) return cudaErrorMemoryAllocation;
  map(*start = reserve(bytes), bytes);
  return cudaSuccess;
}
cudaError_t cudaFree(void* start) {
  if (start == nullptr) return cudaSuccess;
  finish_all();
  const size_t bytes = forget_range(start);
  unmap(start, bytes);
  charge(-static_cast<int64_t>(bytes));
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  finish_all();
  note_range(start, bytes, Space::kPinned);
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  return cudaHostRegister(*start = std::malloc(bytes), bytes, 0);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* facts, const void* address) {
  *facts = {.type = static_cast<cudaMemoryType>(space_of(address)), .device = current_device};
  return cudaSuccess;
}

// Pageable memory has been read or written by the time that the call returns, and any other only once the stream gets
// there.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const auto* first = static_cast<const char*>(from);
  if (space_of(from) == Space::kPageable) {
    enqueue(stream,
            [to, staged = std::vector(first, first + bytes)] { std::memcpy(to, staged.data(), staged.size()); });
    return cudaSuccess;
  }
  if (to < first + bytes && from < static_cast<char*>(to) + bytes) return cudaErrorInvalidValue;
  const Ticket copied = enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  if (space_of(to) == Space::kPageable) spin_until(copied);
  return cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* start, int byte, size_t bytes, cudaStream_t stream) {
  enqueue(stream, [=] { std::memset(start, byte, bytes); });
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  return give(highest, -1);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return give(stream, open_stream()); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, cudaStreamCaptureStatusNone);
}
#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
#endif
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  finish(stream);
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  finish_all();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return give(event, new CUevent_st()); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->time = std::make_shared<CUevent_st::Clock::time_point>();
  event->ticket = enqueue(stream, [time = event->time] { *time = CUevent_st::Clock::now(); });
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->ticket.wait_for(std::chrono::seconds(0)) == std::future_status::ready ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (cudaEventQuery(start) != cudaSuccess || cudaEventQuery(end) != cudaSuccess) return cudaErrorNotReady;
  return give(milliseconds, std::chrono::duration<float, std::milli>(*end->time - *start->time).count());
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  static const bool is_lost = std::getenv("HOST_GPU_LOSES_WAITS") != nullptr;
  if (!is_lost) enqueue(stream, [ticket = event->ticket] { ticket.wait(); });
  return cudaSuccess;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  *handle = reinterpret_cast<cublasHandle_t>(&current_device);
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetStream_v2(cublasHandle_t, cudaStream_t) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t, void*, size_t) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) { return CUBLAS_STATUS_SUCCESS; }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
