#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace meshwright {

// The sizes of all allocations together may not pass this.
inline constexpr int64_t kMostAllocatedBytes = int64_t{1} << 61;

// So many bytes, which are needed from time `lower` up to but not including `upper`. An allocation with no bytes or no
// time gets offset 0 and adds nothing to the height.
struct Allocation {
  int64_t lower = 0;
  int64_t upper = 0;
  int64_t bytes = 0;
};

struct Packing {
  std::vector<int64_t> offsets;  // By allocation. Each is a multiple of any alignment that all the sizes have.
  int64_t height = 0;
};

// The most bytes that are needed at once. No packing is lower.
int64_t live_peak(std::span<const Allocation> allocations);

// Gives allocations whose times overlap places that do not. It takes about as long as sorting them a few dozen times.
Packing pack(std::span<const Allocation> allocations);

// Lowers a packing until its height is at most `good_enough` or is known to be the least, or until `effort` is spent.
// Effort counts work, about a second of it for each unit, so equal questions get equal answers.
Packing compress(std::span<const Allocation> allocations, Packing start, int64_t good_enough, double effort);

}  // namespace meshwright
