#pragma once

#include <torch/library.h>

namespace meshwright {

// Throws for any layout but the strided one.
void check_layout(c10::Layout layout);
// Makes each way to a sparse, quantized, nested or oneDNN tensor on the device an error that says what to do instead.
void register_refusals(torch::Library& kernels);

}  // namespace meshwright
