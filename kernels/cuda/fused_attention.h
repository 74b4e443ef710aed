#pragma once

#include "kernels/common/kernel.h"
#include "kernels/cuda/gpu.h"

namespace meshwright {

// One of the fused kernels that PyTorch has for attention: cuDNN's, FlashAttention, or the memory-efficient one.
class FusedAttention {
 public:
  // Nothing if none takes the op. With dropout the choice rests on the whole op, so it is the same for all its pieces,
  // forward and backward.
  static std::optional<FusedAttention> choose(Gpu& gpu, const KernelSpec& spec);

  // Forward or backward, as the number of inputs says. Dropout draws as if the first head were number `first_head` of a
  // larger batch.
  Tensors run(const Tensors& inputs, int64_t key, int64_t first_head) const;

 private:
  enum class Kind : uint8_t { kFlash, kEfficient };

  FusedAttention(Gpu& gpu, Kind kind, bool causal, double scale, double dropout)
      : gpu_(&gpu), kind_(kind), causal_(causal), scale_(scale), dropout_(dropout) {}

  static bool draws_by_head(Gpu& gpu, Kind kind);
  bool prefers_cudnn(const Tensors& in) const;
  Tensors cudnn(const Tensors& in) const;
  Tensors flash(const Tensors& in, int64_t key, int64_t offset) const;
  Tensors efficient(const Tensors& in, int64_t key, int64_t offset) const;

  Gpu* gpu_;
  Kind kind_;
  bool causal_;
  double scale_;
  double dropout_;
};

}  // namespace meshwright
