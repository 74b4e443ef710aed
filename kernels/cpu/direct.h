#pragma once

#include "kernels/cpu/primitive.h"

namespace meshwright {

// A convolution or one of its gradients as contractions over the images where they lie, or over a padded copy.
// Null where that would be slow, as it is for groups of few channels.
std::shared_ptr<const Primitive> direct_convolution(const Convolution& problem);

std::shared_ptr<const Primitive> direct_matmul(const Array& a, const Array& b, bool bias);

}  // namespace meshwright
