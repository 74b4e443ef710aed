#pragma once

namespace meshwright {

// The script's settings for cuBLAS and cuDNN, with PyTorch's defaults. CPU workers have no use for them.
struct MathMode {
  bool tf32_matmuls = false;
  bool tf32_convolutions = true;
  bool narrow_half_sums = true;  // A 16-bit matmul may add up its parts in 16 bits.
  bool narrow_bfloat_sums = true;
  bool times_convolutions = false;  // cudnn.benchmark
  bool deterministic = false;

  bool operator==(const MathMode&) const = default;
};

}  // namespace meshwright
