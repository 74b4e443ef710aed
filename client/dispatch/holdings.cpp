#include "client/dispatch/holdings.h"

#include "ir/plan.h"

namespace meshwright {

std::vector<Holdings::Held> Holdings::of(std::span<const Handle> handles) const {
  std::vector<Held> values;
  for (const Handle handle : handles) values.push_back(at(handle));
  return values;
}

void Holdings::put(Handle handle, Held held) {
  remove(handle);
  const auto& [mesh, layout] = held.placement;
  const Buffer whole{held.type, layout, mesh};
  const int sole = whole.sole_rank();
  const Ranks ranks = sole < 0 ? Ranks{mesh.first, mesh.first + mesh.ranks()} : Ranks{sole, sole + 1};
  const int64_t bytes = Block::aligned(whole.largest_bytes(1));
  sizes_[handle] = {ranks, bytes};
  totals_[ranks] += bytes;
  values_[handle] = std::move(held);
}

void Holdings::note_use(Handle handle, bool weight) {
  Held& held = values_.at(handle);
  held.weight = held.weight || weight;
  held.parked = false;
}

void Holdings::remove(Handle handle) {
  values_.erase(handle);
  if (const auto size = sizes_.extract(handle)) totals_[size.mapped().first] -= size.mapped().second;
}

std::vector<int64_t> Holdings::bytes(int ranks, std::span<const Handle> except) const {
  std::map<Ranks, int64_t> totals = totals_;
  for (const Handle handle : except) {
    if (const auto size = sizes_.find(handle); size != sizes_.end()) totals[size->second.first] -= size->second.second;
  }
  std::vector<int64_t> by_rank(ranks);
  for (const auto& [range, total] : totals) {
    for (int rank = range.first; rank < range.second; ++rank) by_rank[rank] += total;
  }
  return by_rank;
}

}  // namespace meshwright
