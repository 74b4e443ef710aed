#pragma once

#include <optional>

#include "ir/graph.h"

// How a piece's elements lie in memory. Strides count elements.
namespace meshwright {

// Without gaps, and with the dimensions nested as they are under `model`. An empty model is row-major.
Ints dense_strides(const Shape& shape, const Ints& model = {});
// Whether they reach each element at the same place. Empty strides are row-major.
bool same_strides(const Shape& shape, const Ints& a, const Ints& b);
// The strides with which the same memory shows the same elements in another shape, if any do.
std::optional<Ints> reshaped_strides(const Shape& shape, const Ints& strides, const Shape& wanted);

}  // namespace meshwright
