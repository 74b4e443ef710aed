#pragma once

#include "ir/math_mode.h"
#include "kernels/common/kernel.h"

namespace meshwright {

// For all of ATen's ops from now on.
void set_determinism(Determinism wanted);

// Whether several ranks each compute the same result of the op.
bool is_repeated(const KernelSpec& spec);

// Runs a GPU's kernel with deterministic algorithms. If it has none, that is told to the spec's `copies_differ`.
Kernel reproducibly(const KernelSpec& spec, Kernel kernel);

}  // namespace meshwright
