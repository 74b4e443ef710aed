#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "shim/recorder/tape/value.h"

// What a script reads under `meshwright plan`, where the workers compute nothing.
//
// A real that descends from a weight or a draw is 1, and such an integer is 0. What follows from those by integer ops,
// and what follows from the inputs alone, is worked out here if it is small. So counters, masks and stopping criteria
// behave, and the script takes the path of a real run.
namespace meshwright {

// By the call's outputs, as in Value::guess. It is empty if they cannot be guessed.
using Guesses = std::vector<std::optional<Blob>>;

// On the CPU. It may repeat one element, and must not be written to.
at::Tensor placeholder_for(const Value& value);

// Before the call is recorded. `operands` are the mesh tensors among the arguments.
Guesses guess_op(const Call& call, c10::ArrayRef<at::Tensor> operands, const c10::OperatorHandle& op,
                 c10::ArrayRef<c10::IValue> arguments);
Guesses guess_copy(const Call& call, c10::ArrayRef<at::Tensor> operands);

}  // namespace meshwright
