#pragma once

#include "kernels/kernel.h"

// The makers that make_kernel chooses among.
namespace meshwright {

// Any op that PyTorch's dispatcher knows.
Kernel aten_kernel(const Op& op);
// Views, casts and fills. Null for any other op.
Kernel layout_kernel(const KernelSpec& spec);
// Its inputs are followed by the tensors that it is to fill.
Kernel fused_kernel(const KernelSpec& spec);
Kernel probe_kernel(const KernelSpec& spec);
Kernel random_kernel(const KernelSpec& spec);
Kernel attention_kernel(const KernelSpec& spec);
Kernel attention_backward_kernel(const KernelSpec& spec);
Kernel enter_turn_kernel(const KernelSpec& spec);
// Its second input is its own result of the turn before, which is absent in the first.
Kernel leave_turn_kernel(const KernelSpec& spec);
// The steps of a log_softmax whose rows may be split.
Kernel softmax_kernel(const KernelSpec& spec);
// These take indices into a table, or into classes, of which the rank may hold only some.
Kernel embedding_kernel(const KernelSpec& spec);
Kernel embedding_backward_kernel(const KernelSpec& spec);
Kernel nll_loss_kernel(const KernelSpec& spec);
// These use oneDNN where it applies, and ATen otherwise.
Kernel matmul_kernel(const KernelSpec& spec);
Kernel convolution_kernel(const KernelSpec& spec);

}  // namespace meshwright
