#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

#include "shim/recorder/device/arguments.h"
#include "shim/recorder/tape/value.h"

namespace meshwright {

// What an op does with arguments of some metadata, found once and then cached.
struct Inference {
  enum class Route : uint8_t {
    kRecord,
    kHost,    // No worker can run it.
    kProbe,   // Only its data decides the types of its results. `call` finds them out, as an ops::Probe.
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
  bool may_refuse = false;  // It has Trait::kRefusesMatrices.
  std::vector<Return> returns;
  std::vector<std::pair<size_t, Shape>> resizes;  // By operand.
  std::optional<c10::OperatorHandle> twin;
};

// Whether an argument is given anew with each run, and so is no part of a call's metadata.
bool is_scalar_input(const c10::FunctionSchema& schema, size_t index, const c10::IValue& value);
// Such a number stays in the graph if it divides a sort's order. It then says which token each sorted row belongs to.
std::optional<int64_t> divisor_of_order(const c10::FunctionSchema& schema, Arguments arguments, size_t index);

// The tensors must be on the mesh, and prepared for reading.
// Throws what the op would throw on the CPU if the arguments do not fit.
Inference infer(const c10::OperatorHandle& op, Arguments arguments);
// For an op on the probe's route, once the probe has given the types of its results.
Inference infer(const c10::OperatorHandle& op, Arguments arguments, const std::vector<TensorType>& results);

}  // namespace meshwright
