#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

// The tensors among the arguments of a boxed call.
namespace meshwright {

using Arguments = c10::ArrayRef<c10::IValue>;

// Calls `visit(tensor)` for each place for a tensor in `value`, and returns whether it is such an argument.
template <class Visit>
bool for_each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
    return true;
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) return false;
  for (const c10::IValue& item : value.toListRef()) visit(item.isTensor() ? item.toTensor() : at::Tensor());
  return true;
}

// A copy of `value` with `convert(tensor)` for each defined tensor.
c10::IValue map_tensors(const c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> convert);

bool is_optional_tensor(const c10::Argument& formal);
bool is_written(const c10::Argument& formal);

}  // namespace meshwright
