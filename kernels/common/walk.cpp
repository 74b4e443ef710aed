#include "kernels/common/walk.h"

#include <algorithm>

namespace meshwright {

void Walk::simplify() {
  size_t kept = 0;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) continue;
    auto is_even = [&](const Input& input) { return input.strides[kept - 1] == input.strides[dim] * shape[dim]; };
    if (kept > 0 && std::ranges::all_of(inputs, is_even)) {
      shape[kept - 1] *= shape[dim];
    } else {
      shape[kept++] = shape[dim];
    }
    for (Input& input : inputs) input.strides[kept - 1] = input.strides[dim];
  }
  shape.resize(kept);
  for (Input& input : inputs) input.strides.resize(kept);
  if (kept > 0) return;
  shape = {1};
  for (Input& input : inputs) input.strides = {1};
}

}  // namespace meshwright
