#pragma once

#include "kernels/kernel.h"

// The makers that make_kernel chooses among.
namespace meshwright {

// Whether a kernel's inputs are made row-major first, where it is not known to take any strides.
enum class Operands : uint8_t { kRowMajor, kAsTheyLie };

// Any op that PyTorch's dispatcher knows.
Kernel aten_kernel(const Op& op, Target target, Operands operands = Operands::kRowMajor);
// Views, casts and fills. Null for any other op.
Kernel layout_kernel(const KernelSpec& spec);
Kernel fused_kernel(const KernelSpec& spec);
Kernel fused_sums_kernel(const KernelSpec& spec);
Kernel probe_kernel(const KernelSpec& spec);
Kernel random_kernel(const KernelSpec& spec);
// Forward or backward.
Kernel attention_kernel(const KernelSpec& spec);
Kernel enter_turn_kernel(const KernelSpec& spec);
// Its last input is its own result of the turn before, which is absent in the first.
Kernel leave_turn_kernel(const KernelSpec& spec);
// The steps of a log_softmax whose rows may be split.
Kernel softmax_kernel(const KernelSpec& spec);
Kernel fused_softmax_kernel(const KernelSpec& spec);
// These take indices into a table, or into classes, of which the rank may hold only some.
Kernel embedding_kernel(const KernelSpec& spec);
Kernel embedding_backward_kernel(const KernelSpec& spec);
Kernel nll_loss_kernel(const KernelSpec& spec);
// These use the faster of their own code and oneDNN where those apply, and ATen otherwise.
Kernel matmul_kernel(const KernelSpec& spec);
Kernel convolution_kernel(const KernelSpec& spec);
// A kLeaveTurn that has taken in the matmul before it.
Kernel accumulating_matmul_kernel(const KernelSpec& spec);
// A convolution or one of its gradients, on ATen.
Kernel plain_convolution_kernel(const KernelSpec& spec, Operands operands);
// The same, with its operands put in the layout that the plan has for it.
Kernel aten_convolution_kernel(const KernelSpec& spec);

Kernel gpu_fused_kernel(const KernelSpec& spec);
Kernel gpu_softmax_kernel(const KernelSpec& spec);
Kernel gpu_attention_kernel(const KernelSpec& spec);

}  // namespace meshwright
