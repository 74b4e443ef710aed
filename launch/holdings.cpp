#include "launch/holdings.h"

#include "ir/plan.h"

namespace meshwright {

void Holdings::add(Handle handle, const TensorType& type, const Placement& placement) {
  const Ranks ranks = {placement.mesh.first, placement.mesh.first + placement.mesh.ranks()};
  const int64_t bytes = Block::aligned(Buffer{type, placement.layout, placement.mesh}.largest_bytes(1));
  values_[handle] = {ranks, bytes};
  totals_[ranks] += bytes;
}

void Holdings::remove(Handle handle) {
  if (const auto value = values_.extract(handle)) totals_[value.mapped().first] -= value.mapped().second;
}

std::vector<int64_t> Holdings::bytes(int ranks, std::span<const Handle> except) const {
  std::map<Ranks, int64_t> totals = totals_;
  for (const Handle handle : except) {
    if (const auto value = values_.find(handle); value != values_.end())
      totals[value->second.first] -= value->second.second;
  }
  std::vector<int64_t> by_rank(ranks);
  for (const auto& [range, total] : totals) {
    for (int rank = range.first; rank < range.second; ++rank) by_rank[rank] += total;
  }
  return by_rank;
}

}  // namespace meshwright
