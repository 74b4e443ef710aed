#include "planner/memory/packing/problem.h"

#include <algorithm>
#include <numeric>

namespace meshwright::packing {

Problem::Problem(std::span<const Allocation> allocations) : allocation_count(allocations.size()) {
  std::vector<std::pair<int64_t, int>> arrivals;
  for (size_t id = 0; id < allocations.size(); ++id) {
    if (allocations[id].bytes > 0 && allocations[id].lower < allocations[id].upper)
      arrivals.emplace_back(allocations[id].lower, id);
  }
  std::ranges::sort(arrivals);
  std::vector<std::pair<int64_t, int>> departures;
  for (const auto& [time, id] : arrivals) {
    departures.emplace_back(allocations[id].upper, blocks.size());
    blocks.push_back({.size = allocations[id].bytes});
    allocation_of.push_back(id);
    grain = std::gcd(grain, allocations[id].bytes);
  }
  std::ranges::sort(departures);
  grain = std::max<int64_t>(grain, 1);
  for (Block& block : blocks) block.size /= grain;

  // A section ends at each departure that follows an arrival.
  int arrived = 0;
  int64_t live = 0;
  for (const auto& [time, leaving] : departures) {
    const int before = arrived;
    for (; arrived < size() && arrivals[arrived].first < time; ++arrived) {
      blocks[arrived].begin = sections();
      live += blocks[arrived].size;
    }
    if (arrived > before) loads.push_back(live);
    peak = std::max(peak, live);
    blocks[leaving].end = sections();
    live -= blocks[leaving].size;
  }
}

int64_t Problem::height_of(const Offsets& offsets) const {
  int64_t height = 0;
  for (int id = 0; id < size(); ++id) height = std::max(height, offsets[id] + blocks[id].size);
  return height;
}

Offsets Problem::offsets_of(const Packing& packing) const {
  Offsets offsets;
  for (const int allocation : allocation_of) offsets.push_back(packing.offsets[allocation] / grain);
  return offsets;
}

Packing Problem::packing_of(const Offsets& offsets) const {
  Packing packing{std::vector<int64_t>(allocation_count), height_of(offsets) * grain};
  for (int id = 0; id < size(); ++id) packing.offsets[allocation_of[id]] = offsets[id] * grain;
  return packing;
}

}  // namespace meshwright::packing
