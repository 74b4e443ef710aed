#pragma once

#include "kernels/cpu/primitive.h"

namespace meshwright {

// A convolution with one filter for each channel, or one of its gradients. Null for any other, and unless its images
// have two dimensions and are channels-last.
std::shared_ptr<const Primitive> depthwise_convolution(const Convolution& problem);

}  // namespace meshwright
