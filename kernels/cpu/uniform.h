#pragma once

#include <span>

#include "ir/region.h"

namespace meshwright {

// The uniform draws of kernels/common/philox.h, many counters at a time. `elements` says which of the whole tensor's a
// rank holds, each as a byte, and `first` is a position among those.
void draw_uniform(int64_t key, int digits, const Slice& elements, int64_t first, std::span<float> draws);

}  // namespace meshwright
