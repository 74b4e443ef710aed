#pragma once

#include "kernels/cpu/tiles.h"

namespace meshwright {

// The product of a few rows with a linear layer's weight, as in decoding. Packing the weight would take longer than
// that, so each element is a dot product of two rows as they lie. All widths of vector add its terms in one order.
struct FewRows {
  static constexpr int64_t kMostRows = 16;
  static constexpr int64_t kLeastDepth = 16;

  int64_t rows;
  int64_t columns;
  int64_t depth;
  const float* x;
  int64_t x_stride;
  const float* weight;  // A row for each column of the result.
  int64_t weight_stride;
  const float* bias;  // May be null.
  float* result;      // Row-major.
};

void multiply(const FewRows& work, Lanes lanes = widest_lanes());

}  // namespace meshwright
