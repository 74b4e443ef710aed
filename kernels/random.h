#pragma once

#include "kernels/gpu/gpu.h"
#include "kernels/kernel.h"

namespace meshwright {

// Draws one rank's piece of a random tensor. Element i of the whole tensor comes from position i of the Philox stream
// with the given key, so it is the same whichever rank draws it, in whatever layout and on whatever device.
class RandomPiece {
 public:
  enum class Law : uint8_t { kUniform, kNormal };

  RandomPiece(const Buffer& buffer, Seat seat, Target target, Law law);

  at::Tensor draw(int64_t key) const;
  const Slice& elements() const { return elements_; }

 private:
  template <class Real>
  at::Tensor draw_here(int64_t key) const;
  at::Tensor draw_on_gpu(int64_t key) const;

  Shape shape_;
  at::ScalarType dtype_;
  Target target_;
  bool normal_;
  int digits_;
  Slice elements_;  // Each counts as a byte.
  Gpu::Function function_ = nullptr;
};

}  // namespace meshwright
