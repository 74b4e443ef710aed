#pragma once

#include "kernels/common/table.h"

namespace meshwright {

// A convolution or one of its gradients, on ATen.
Kernel plain_convolution_kernel(const KernelSpec& spec, Operands operands);
// The same, with its operands put in the layout that the plan has for it. ATen chooses an algorithm of cuDNN's the
// first time that it sees a problem, and keeps it.
Kernel aten_convolution_kernel(const KernelSpec& spec);

}  // namespace meshwright
