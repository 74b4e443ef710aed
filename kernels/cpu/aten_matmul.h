#pragma once

#include "kernels/cpu/primitive.h"

namespace meshwright {

// On the BLAS that PyTorch was built with.
std::shared_ptr<const Primitive> aten_matmul(const Array& a, const Array& b, bool bias);

}  // namespace meshwright
