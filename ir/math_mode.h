#pragma once

#include <cstdint>

namespace meshwright {

// What torch.use_deterministic_algorithms asks for where an op has no such algorithm.
enum class Determinism : uint8_t { kOff, kWarn, kRaise };

// The script's settings for kernels, with PyTorch's defaults. CPU workers have a use for the last alone.
struct MathMode {
  bool tf32_matmuls = false;
  bool tf32_convolutions = true;
  bool narrow_half_sums = true;  // A 16-bit matmul may add up its parts in 16 bits.
  bool narrow_bfloat_sums = true;
  bool times_convolutions = false;  // cudnn.benchmark
  bool deterministic = false;       // cudnn.deterministic
  Determinism algorithms = Determinism::kOff;

  bool operator==(const MathMode&) const = default;
};

}  // namespace meshwright
