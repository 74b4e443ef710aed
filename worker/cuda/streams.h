#pragma once

#include <cuda_runtime_api.h>

#include "comm/collectives/streams.h"
#include "kernels/cuda/moves.h"

namespace meshwright {

class CudaEvent final : public Event {
 public:
  // Records it. Only a timed one knows when it passed, and takes longer to.
  CudaEvent(cudaStream_t stream, bool timed);
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override;

  bool has_passed() const override;
  double seconds_since(const CudaEvent& earlier) const;
  cudaEvent_t handle() const { return event_; }

 private:
  cudaEvent_t event_ = nullptr;
};

class CudaStreams final : public Streams {
 public:
  explicit CudaStreams(Gpu& gpu);

  Stream& compute() override { return *compute_; }
  std::unique_ptr<Stream> open() override;

 private:
  GpuMoves moves_;
  std::unique_ptr<Stream> compute_;
};

}  // namespace meshwright
