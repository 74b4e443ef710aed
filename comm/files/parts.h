#pragma once

#include <functional>
#include <span>

#include "ir/region.h"

// Puts any piece of a value together from the parts in which it was stored, in bounded memory.
namespace meshwright {

// Some of a value's elements, which lie densely in a file.
struct FilePart {
  Region region;
  std::function<void(int64_t offset, std::span<std::byte> into)> read;  // From the part's start.
};

// Cuts the region into pieces of a few megabytes, which follow each other in its dense storage.
std::vector<Region> chunks_of(const Region& region, DType dtype);
// Fills the dense storage of `wanted`. Throws unless the parts have as many of its elements as there are.
void assemble(const Region& wanted, DType dtype, const std::vector<FilePart>& parts, std::span<std::byte> into);

// As in a wire::Part. Throws for runs that are out of order, or outside the shape.
std::vector<int64_t> flatten(const Region& region);
Region unflatten(std::span<const int64_t> numbers, const Shape& shape);

}  // namespace meshwright
