#include "shim/recorder/device/math_settings.h"

#include <ATen/Context.h>

namespace meshwright {

MathMode current_math() {
  const at::Context& context = at::globalContext();
  // The `allow_tf32` flags write to `fp32_precision` too, but their own getters throw once a script has used both.
  auto allows_tf32 = [&](at::Float32Op op) {
    return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  };
  constexpr auto kNarrowSums = at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK;
  const bool matmuls = allows_tf32(at::Float32Op::MATMUL);
  const Determinism strictness = context.deterministicAlgorithmsWarnOnly() ? Determinism::kWarn : Determinism::kRaise;
  // Without cuDNN a convolution would be a matmul.
  return {.tf32_matmuls = matmuls,
          .tf32_convolutions = context.userEnabledCuDNN() ? allows_tf32(at::Float32Op::CONV) : matmuls,
          .narrow_half_sums = context.allowFP16ReductionCuBLAS() == kNarrowSums,
          .narrow_bfloat_sums = context.allowBF16ReductionCuBLAS() == kNarrowSums,
          .times_convolutions = context.benchmarkCuDNN(),
          .deterministic = context.deterministicCuDNN(),
          .algorithms = context.deterministicAlgorithms() ? strictness : Determinism::kOff};
}

bool wants_plain_attention() {
  const at::Context& context = at::globalContext();
  return !context.userEnabledFlashSDP() && !context.userEnabledMemEfficientSDP() && !context.userEnabledCuDNNSDP();
}

}  // namespace meshwright
