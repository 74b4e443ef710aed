#pragma once

#include <torch/library.h>

namespace meshwright {

// Throws for any layout but the strided one.
void check_layout(c10::Layout layout);
// Makes each way to a sparse, quantized, nested or oneDNN tensor on the device an error that says what to do instead.
void register_refusals(torch::Library& kernels);

// Throws, for an op that the device has only for some sparse operands.
void refuse_sparse(const char* op);

}  // namespace meshwright
