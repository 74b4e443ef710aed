#pragma once

#include "kernels/cpu/primitive.h"

namespace meshwright {

// A 3×3 convolution or one of its gradients by Winograd's F(2×2, 3×3), with 16 multiplications in place of 36. Its
// transforms only add and halve, so it rounds no worse than the plain sum, which larger tiles would.
// Null unless it has a stride and dilation of 1, one group and channels-last images.
std::shared_ptr<const Primitive> winograd_convolution(const Convolution& problem);

}  // namespace meshwright
