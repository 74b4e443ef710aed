#include "worker/backend.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>

#include "base/task_thread.h"
#include "comm/transports/nccl/nccl_queues.h"
#include "configs/settings.h"
#include "kernels/cuda/device/allocator.h"
#include "kernels/cuda/device/cuda_gpu.h"
#include "kernels/cuda/device/driver.h"
#include "kernels/cuda/target.h"
#include "worker/cuda/streams.h"

namespace meshwright {
namespace {

// PyTorch keeps pinned memory for good, so a large tensor, which seldom moves twice, does without.
constexpr size_t kLargestPinned = size_t{128} << 20;
constexpr size_t kPassageBytes = size_t{16} << 20;
constexpr std::chrono::microseconds kBetweenLooks{20};

// For the kernels that are loaded later, their stacks, and cuDNN.
constexpr int64_t kHeadroomBytes = int64_t{1} << 30;

int64_t unused_bytes() {
  size_t free = 0;
  size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "tell the size of its memory");
  return static_cast<int64_t>(free);
}

// In communicators of all ranks: the narrow ones for messages, and those of a mesh's axes if the ranks can form one.
int64_t later_communicators(int ranks) {
  for (int divisor = 2; divisor * divisor <= ranks; ++divisor) {
    if (ranks % divisor == 0) return 3;
  }
  return 1;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const wire::ConfigureT& setup, std::unique_ptr<Rendezvous> rendezvous)
      : gpu_(setup.gpu),
        target_(gpu_, Settings::parse(setup.settings).tuned_kernels),
        streams_(gpu_),
        downloads_(streams_.open()),
        snapshots_(streams_.open()),
        index_(setup.gpu),
        rendezvous_(std::move(rendezvous)) {
    const int64_t before = unused_bytes();
    queues_ = open_nccl_queues(streams_, *rendezvous_);
    const int64_t after = unused_bytes();
    const int64_t reserve = kHeadroomBytes + later_communicators(setup.ranks) * std::max<int64_t>(before - after, 0);
    require(after > reserve, "its GPU has ", after >> 20, " MiB free once it has connected, and needs more than ",
            reserve >> 20);
    free_bytes_ = after - reserve;
    watcher_.post([index = setup.gpu] { cudaSetDevice(index); });
  }

  const Target& target() override { return target_; }
  Queues& queues() override { return *queues_; }
  Pool& pool() override { return gpu_.pool(); }
  std::optional<int64_t> free_bytes() const override { return free_bytes_; }
  c10::DataPtr adopt(void* block) const override { return adopt_on_gpu(block); }
  void trim() override { gpu_.pool().trim(); }

  at::Tensor staging_for(const at::Tensor& tensor) override {
    return at::empty(tensor.sizes(), at::dtype(tensor.scalar_type()).pinned_memory(tensor.nbytes() <= kLargestPinned));
  }

  // If that is refused, the copies are only slower.
  void pin(std::span<std::byte> memory) override {
    cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterDefault);
    cudaGetLastError();
  }

  at::Tensor download(const at::Tensor& tensor, const Mark& made) override {
    at::Tensor copy = staging_for(tensor);
    const auto stream = static_cast<cudaStream_t>(downloads_->handle());
    downloads_->await(made ? made : streams_.compute().mark());
    check_cuda(
        cudaMemcpyAsync(copy.data_ptr(), tensor.const_data_ptr(), tensor.nbytes(), cudaMemcpyDeviceToHost, stream),
        "read a tensor");
    check_cuda(cudaStreamSynchronize(stream), "finish its work");
    queues_->check();
    return copy;
  }

  void read_out(std::span<const std::byte> memory, const Mark& made, const Sink& sink) override {
    cudaSetDevice(index_);
    const auto stream = static_cast<cudaStream_t>(snapshots_->handle());
    if (!passage_.defined()) passage_ = at::empty(kPassageBytes, at::dtype(at::kByte).pinned_memory(true));
    snapshots_->await(made);
    for (size_t done = 0; done < memory.size(); done += kPassageBytes) {
      const std::span part(static_cast<std::byte*>(passage_.data_ptr()), std::min(kPassageBytes, memory.size() - done));
      check_cuda(cudaMemcpyAsync(part.data(), &memory[done], part.size(), cudaMemcpyDeviceToHost, stream),
                 "read a tensor");
      check_cuda(cudaStreamSynchronize(stream), "finish its work");
      queues_->check();
      sink(part);
    }
  }

  std::optional<Conveyor::Link> open_link() override {
    const at::Tensor passage = at::empty(Conveyor::kPassageBytes, at::dtype(at::kByte).pinned_memory(true));
    auto copy = [this, stream = std::shared_ptr(streams_.open())](void* to, const void* from, size_t bytes,
                                                                  const Mark& after) {
      cudaSetDevice(index_);
      const auto handle = static_cast<cudaStream_t>(stream->handle());
      stream->await(after);
      check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle), "copy an offloaded tensor");
      check_cuda(cudaStreamSynchronize(handle), "finish its work");
    };
    return {{copy, {static_cast<std::byte*>(passage.data_ptr()), [passage](std::byte*) {}}}};
  }

  void set_math(const MathMode& math) override {
    Backend::set_math(math);
    at::Context& context = at::globalContext();
    context.setAllowTF32CuBLAS(math.tf32_matmuls);
    context.setAllowTF32CuDNN(math.tf32_convolutions);
    context.setAllowFP16ReductionCuBLAS(math.narrow_half_sums);
    context.setAllowBF16ReductionCuBLAS(math.narrow_bfloat_sums);
    context.setBenchmarkCuDNN(math.times_convolutions);
    context.setDeterministicCuDNN(math.deterministic);
  }

  void begin_run() override {
    gpu_.trim_tables();
    start_ = std::make_shared<CudaEvent>(compute_stream(), true);
  }

  Stamp stamp() override {
    return [start = start_, now = std::make_shared<CudaEvent>(compute_stream(), true)] {
      return now->seconds_since(*start);
    };
  }

  void end_run(Ending ending) override {
    auto before = std::exchange(end_, std::make_shared<CudaEvent>(compute_stream(), true));
    watcher_.post(
        [this, before = std::move(before), start = std::move(start_), end = end_, ending = std::move(ending)] {
          try {
            await(*end);
            ending.done(end->seconds_since(*start), before ? start->seconds_since(*before) : 0);
          } catch (const std::exception& error) {
            ending.failed(error);
          }
        });
  }

  void finish() override {
    check_cuda(cudaStreamSynchronize(compute_stream()), "finish its work");
    queues_->check();
  }

 private:
  cudaStream_t compute_stream() const { return static_cast<cudaStream_t>(gpu_.stream()); }

  // An aborted transfer lets the work behind it pass, so the last look is at the transfers.
  void await(const Event& event) const {
    for (; !event.has_passed(); std::this_thread::sleep_for(kBetweenLooks)) queues_->check();
    queues_->check();
  }

  CudaGpu gpu_;
  CudaTarget target_;
  CudaStreams streams_;
  std::unique_ptr<Stream> downloads_;  // So that a read need not wait for the rest of its run.
  std::unique_ptr<Stream> snapshots_;
  at::Tensor passage_;  // Pinned, for snapshots.
  int index_;
  std::unique_ptr<Rendezvous> rendezvous_;
  std::unique_ptr<Queues> queues_;
  int64_t free_bytes_ = 0;
  std::shared_ptr<CudaEvent> start_;
  std::shared_ptr<CudaEvent> end_;
  TaskThread watcher_;
};

}  // namespace

std::unique_ptr<Backend> open_cuda(int rank, const wire::ConfigureT& setup) {
  // Streams that share one of the GPU's own queues hold each other up, and by default it has only eight.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  // A communicator then takes all its memory at once, and not at each algorithm's first use.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/0);
  return std::make_unique<CudaBackend>(setup, meet_at_daemons(rank, setup.ranks));
}

}  // namespace meshwright
