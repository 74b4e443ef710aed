#pragma once

#include "shim/recorder/ops/inference.h"

namespace meshwright {

// Meta kernels, and probes, do not always give the types and strides that the op's real kernel does. This mends the
// call's results, so that a `view` is legal just where it would be, and a backward kernel gets what it expects.
// tests/sweeps finds the ops that need it.
void match_real_kernel(const c10::OperatorHandle& op, Arguments arguments, Call& call);

}  // namespace meshwright
