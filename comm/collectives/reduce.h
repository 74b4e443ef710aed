#pragma once

#include <cstddef>
#include <span>

#include "ir/layout.h"

namespace meshwright {

// Combines equally long arrays in the order given, so that every rank that does so gets the same bits. 16-bit floats
// are combined in single precision, and NaN wins a maximum or minimum. `result` must not overlap a term.
void reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype, Reduction reduction);

// Fills `result` with the term that changes nothing.
void fill_neutral(std::span<std::byte> result, DType dtype, Reduction reduction);

}  // namespace meshwright
