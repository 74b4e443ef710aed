#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/tensor_type.h"

// What ops::Probe gives: for each result a row of its element type, its rank and its sizes.
namespace meshwright {

TensorType probe_type(size_t results);

// Without `types`, or if a rank is too high for a row, the numbers say that the op has failed.
void encode_probe(const std::optional<std::vector<TensorType>>& types, std::span<int64_t> numbers);
std::optional<std::vector<TensorType>> decode_probe(std::span<const int64_t> numbers);

}  // namespace meshwright
