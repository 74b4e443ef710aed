#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace meshwright {

// The boxed kernel of the mesh device: puts the op on the tape, and returns tensors of the shapes it will give.
void record_op(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Records `target.copy_(given)` for two mesh tensors. A whole copy may share its source's value, which for a view has
// another shape.
void record_copy(const at::Tensor& target, const at::Tensor& given, bool may_share = true);

// Calls `record_op` for an op with one result, or none that matters.
at::Tensor record(const c10::OperatorHandle& op, torch::jit::Stack arguments);

c10::OperatorHandle find_op(const char* name);

}  // namespace meshwright
