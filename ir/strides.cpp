#include "ir/strides.h"

#include <algorithm>
#include <numeric>

namespace meshwright {

Ints dense_strides(const Shape& shape, const Ints& model) {
  std::vector<size_t> inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (!model.empty()) std::ranges::stable_sort(inner_first, {}, [&](size_t dim) { return model[dim]; });
  Ints strides(shape.size());
  int64_t next = 1;
  for (const size_t dim : inner_first) {
    strides[dim] = next;
    next *= std::max<int64_t>(shape[dim], 1);
  }
  return strides;
}

bool same_strides(const Shape& shape, const Ints& a, const Ints& b) {
  int64_t row_major = 1;
  for (size_t dim = shape.size(); dim-- > 0; row_major *= shape[dim]) {
    if (shape[dim] > 1 && (a.empty() ? row_major : a[dim]) != (b.empty() ? row_major : b[dim])) return false;
  }
  return true;
}

// From the innermost dimension outwards, the wanted ones must use up each evenly spaced run of the given ones.
std::optional<Ints> reshaped_strides(const Shape& shape, const Ints& strides, const Shape& wanted) {
  if (product(shape) <= 1 || same_strides(shape, strides, {})) return dense_strides(wanted);
  Ints result(wanted.size());
  size_t given = shape.size();
  int64_t left = 1;  // In the run, in steps of `step`.
  int64_t step = 1;
  for (size_t dim = wanted.size(); dim-- > 0;) {
    while (left % wanted[dim] != 0) {
      if (given-- == 0) return std::nullopt;
      if (shape[given] == 1) continue;
      if (left == 1) step = strides[given];
      if (strides[given] != left * step) return std::nullopt;
      left *= shape[given];
    }
    result[dim] = step;
    step *= wanted[dim];
    left /= wanted[dim];
  }
  return result;
}

}  // namespace meshwright
