#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <optional>

#include "shim/recorder/value.h"

namespace meshwright {

using Arguments = c10::ArrayRef<c10::IValue>;

// What an op does with arguments of some metadata, found once and then cached.
struct Inference {
  enum class Route : uint8_t {
    kRecord,
    kHost,    // No worker can run it.
    kProbe,   // Only its data decides the types of its results. `call` finds them out, as ops::kProbe.
    kResize,  // It resizes a tensor that it writes to. That must be done first.
    kTwin,    // It writes to `out` arguments what `twin` would return.
  };
  // One entry of the schema's returns.
  struct Return {
    int alias_of = -1;  // An argument.
    bool is_list = false;
    size_t tensors = 0;  // How many of the call's results it takes.
  };

  Route route = Route::kRecord;
  Call call;
  bool may_refuse = false;  // As may_refuse_matrix says.
  std::vector<Return> returns;
  std::vector<std::pair<size_t, Shape>> resizes;  // By operand.
  std::optional<c10::OperatorHandle> twin;
};

// Whether an argument is given anew with each run, and so is no part of a call's metadata.
bool is_scalar_input(const c10::FunctionSchema& schema, size_t index, const c10::IValue& value);

// The tensors must be on the mesh, and prepared for reading.
// Throws what the op would throw on the CPU if the arguments do not fit.
Inference infer(const c10::OperatorHandle& op, Arguments arguments);
// For an op on the probe's route, once the probe has given the types of its results.
Inference infer(const c10::OperatorHandle& op, Arguments arguments, const std::vector<TensorType>& results);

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
