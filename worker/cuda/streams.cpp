#include "worker/cuda/streams.h"

#include "comm/collectives/reduce.h"
#include "kernels/cuda/device/driver.h"

namespace meshwright {
namespace {

class CudaStream final : public Stream {
 public:
  CudaStream(const GpuMoves& moves, std::shared_ptr<CUstream_st> stream) : moves_(moves), stream_(std::move(stream)) {}

  void* handle() const override { return stream_.get(); }
  Mark mark() override { return std::make_shared<CudaEvent>(stream_.get(), false); }
  void await(const Mark& mark) override {
    check_cuda(cudaStreamWaitEvent(stream_.get(), static_cast<const CudaEvent&>(*mark).handle()), "order two streams");
  }

  void pack(const Slice& slice, const std::byte* piece, std::byte* packed) override {
    moves_.pack(slice, piece, packed, handle());
  }
  void unpack(const Slice& slice, const std::byte* packed, std::byte* piece) override {
    moves_.unpack(slice, packed, piece, handle());
  }
  void reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype,
              Reduction reduction) override {
    moves_.reduce(terms, result, dtype, reduction, handle());
  }
  void fill_neutral(std::span<std::byte> result, DType dtype, Reduction reduction) override {
    int64_t element = 0;
    meshwright::fill_neutral(std::as_writable_bytes(std::span(&element, 1)), dtype, reduction);
    moves_.fill(result, dtype, element, handle());
  }

 private:
  const GpuMoves& moves_;
  std::shared_ptr<CUstream_st> stream_;
};

}  // namespace

CudaEvent::CudaEvent(cudaStream_t stream, bool timed) {
  check_cuda(cudaEventCreateWithFlags(&event_, timed ? cudaEventDefault : cudaEventDisableTiming), "make an event");
  const cudaError_t result = cudaEventRecord(event_, stream);
  if (result != cudaSuccess) cudaEventDestroy(event_);
  check_cuda(result, "record an event");
}

CudaEvent::~CudaEvent() { cudaEventDestroy(event_); }

bool CudaEvent::has_passed() const {
  const cudaError_t result = cudaEventQuery(event_);
  if (result == cudaErrorNotReady) return false;
  check_cuda(result, "finish its work");
  return true;
}

double CudaEvent::seconds_since(const CudaEvent& earlier) const {
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, earlier.event_, event_), "time its work");
  return 1e-3 * milliseconds;
}

CudaStreams::CudaStreams(Gpu& gpu)
    : moves_(gpu),
      compute_(std::make_unique<CudaStream>(
          moves_, std::shared_ptr<CUstream_st>(static_cast<cudaStream_t>(gpu.stream()), [](cudaStream_t) {}))) {}

// A transfer's few blocks go ahead of the compute stream's many.
std::unique_ptr<Stream> CudaStreams::open() {
  int lowest = 0;
  int highest = 0;
  cudaStream_t stream = nullptr;
  check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "open a stream");
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "open a stream");
  return std::make_unique<CudaStream>(moves_, std::shared_ptr<CUstream_st>(stream, cudaStreamDestroy));
}

}  // namespace meshwright
