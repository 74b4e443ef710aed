#pragma once

#include "ir/math_mode.h"

// What the script has set in `torch.backends`, which PyTorch keeps for all threads alike.
namespace meshwright {

MathMode current_math();
// Whether every fused attention kernel is switched off, as under `sdpa_kernel(SDPBackend.MATH)`.
bool wants_plain_attention();

}  // namespace meshwright
