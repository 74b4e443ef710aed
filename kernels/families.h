#pragma once

#include "kernels/kernel.h"

// The makers that make_kernel chooses among.
namespace meshwright {

// Any op that PyTorch's dispatcher knows.
Kernel aten_kernel(const Op& op);
// Views, casts and fills. Null for any other op.
Kernel layout_kernel(const KernelSpec& spec);
Kernel random_kernel(const KernelSpec& spec);
Kernel attention_kernel(const KernelSpec& spec);
Kernel attention_backward_kernel(const KernelSpec& spec);
// These use oneDNN where it applies, and ATen otherwise.
Kernel matmul_kernel(const KernelSpec& spec);
Kernel convolution_kernel(const KernelSpec& spec);

}  // namespace meshwright
