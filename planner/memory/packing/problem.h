#pragma once

#include <cmath>

#include "planner/memory/packing/packing.h"

namespace meshwright::packing {

// An allocation that takes up room, in the sections from `begin` up to but not including `end`.
struct Block {
  int begin = 0;
  int end = 0;
  int64_t size = 0;

  int length() const { return end - begin; }
  // The size after taking its square root so many times, which unlike a power is the same with every library.
  double rooted_size(int roots) const {
    return roots == 0 ? static_cast<double>(size) : std::sqrt(rooted_size(roots - 1));
  }
  bool operator==(const Block&) const = default;
};

using Offsets = std::vector<int64_t>;  // By block.

// Tenants with their times reduced to as few sections as keep the same pairs overlapping. Sizes, offsets
// and heights are in grains.
struct Problem {
  explicit Problem(std::span<const Allocation> allocations);

  int size() const { return static_cast<int>(blocks.size()); }
  int sections() const { return static_cast<int>(loads.size()); }
  int64_t height_of(const Offsets& offsets) const;
  Offsets offsets_of(const Packing& packing) const;
  Packing packing_of(const Offsets& offsets) const;

  std::vector<Block> blocks;       // In the order of their beginnings.
  std::vector<int> allocation_of;  // By block.
  std::vector<int64_t> loads;      // By section, the size of all its blocks.
  int64_t peak = 0;
  int64_t grain = 0;  // The most bytes that divide every size.
  size_t allocation_count = 0;
};

}  // namespace meshwright::packing
