// cuda_conformance RANKS (own | shared)
//
// Real NCCL, with a GPU for each rank or with one for all. NCCL allows the latter only between what it takes for
// different hosts, which it then joins by sockets.
#include <iostream>
#include <thread>

#include "comm/transports/nccl/nccl_queues.h"
#include "kernels/cuda/device/cuda_gpu.h"
#include "kernels/cuda/device/driver.h"
#include "tests/comm/conformance/processes.h"
#include "tests/comm/conformance/suite.h"
#include "worker/cuda/streams.h"

namespace meshwright {
namespace {

class GpuMember final : public Member {
 public:
  GpuMember(int index, Rendezvous& rendezvous)
      : gpu_(index), streams_(gpu_), queues_(open_nccl_queues(streams_, rendezvous)) {
    gpu_.pool().release(gpu_.pool().allocate(size_t{256} << 20));
  }

  Queues& queues() override { return *queues_; }
  std::shared_ptr<std::byte> upload(const Bytes& bytes) override {
    auto* start = static_cast<std::byte*>(gpu_.pool().allocate(bytes.size()));
    copy(start, bytes.data(), bytes.size());
    return {start, [this](std::byte* block) { gpu_.pool().release(block); }};
  }
  Bytes download(const std::byte* start, size_t size) override {
    for (const Mark end = queues_->mark(); !end->has_passed(); std::this_thread::yield()) queues_->check();
    queues_->check();
    Bytes bytes(size);
    copy(bytes.data(), start, size);
    return bytes;
  }

 private:
  // With pageable memory, the call returns only once it has done with that.
  void copy(std::byte* to, const std::byte* from, size_t size) {
    check_cuda(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, static_cast<cudaStream_t>(gpu_.stream())), "copy");
  }

  CudaGpu gpu_;
  CudaStreams streams_;
  std::unique_ptr<Queues> queues_;
};

}  // namespace
}  // namespace meshwright

int main(int count, char** words) {
  using namespace meshwright;
  return run_in_processes(count, words, [](Rendezvous& rendezvous, const std::string& word) {
    setenv("NCCL_SOCKET_IFNAME", "=lo", /*replace=*/1);
    if (word == "shared") setenv("NCCL_HOSTID", concat("rank", rendezvous.rank()).c_str(), /*replace=*/1);
    GpuMember member(word == "shared" ? 0 : rendezvous.rank(), rendezvous);
    run_conformance(member, rendezvous, std::cout);
    std::_Exit(0);  // As a worker does.
  });
}
