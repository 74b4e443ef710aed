#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace meshwright::host_gpu {

// Stands in for the fused attention kernels, which the CPU lacks. The arguments are copies in host
// memory, with the same strides. False for any other op.
bool run_attention(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace meshwright::host_gpu
