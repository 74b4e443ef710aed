#include "client/recovery/snapshot.h"

#include <algorithm>

#include "comm/files/shelf_files.h"

namespace meshwright {
namespace {

constexpr const char* kWhat = "the last snapshot";

}  // namespace

Snapshot::Snapshot(int64_t id, Roster roster, Holdings::Values values)
    : id_(id), roster_(std::move(roster)), values_(std::move(values)) {
  for (const auto& [handle, held] : values_) {
    std::map<std::pair<int, size_t>, std::vector<int>> holders;  // By original and node.
    for (int rank = held.placement.mesh.first; held.placement.mesh.contains(rank); ++rank)
      holders[{original_of(held.placement, rank), roster_.node_of(rank)}].push_back(rank);
    for (const auto& [key, ranks] : holders) {
      const int64_t bytes = piece_bytes(held.type, held.placement, key.first);
      places_[{handle, key.first}].push_back({ranks[handle % std::ssize(ranks)], 0, bytes});
    }
  }
  // What is to be copied stands first in its file.
  std::map<int, int64_t> ends;
  for (const bool copied : {true, false}) {
    for (auto& [key, places] : places_) {
      if ((places.size() == 1 && roster_.nodes.size() > 1) != copied) continue;
      for (Place& place : places) {
        wire::SaveT& order = orders_[place.file];
        order.snapshot = id;
        order.handles.push_back(key.first);
        order.replicated_bytes += copied ? place.bytes : 0;
        place.offset = std::exchange(ends[place.file], ends[place.file] + place.bytes);
        bytes_ += place.bytes;
      }
    }
  }
  for (auto& [file, order] : orders_) order.buddy = concat(roster_.nodes[buddy_of(file)]);
}

std::vector<Stored::Copy> Snapshot::copies_of(Handle handle, int original) const {
  std::vector<Stored::Copy> copies;
  for (const Place& place : places_.at({handle, original})) {
    auto add = [&](size_t node) {
      copies.push_back({roster_.ids[node], roster_.nodes[node], snapshot_name(id_, place.file), place.offset});
    };
    add(roster_.node_of(place.file));
    if (place.offset < orders_.at(place.file).replicated_bytes) add(buddy_of(place.file));
  }
  return copies;
}

// Each piece counts as a value of its own, so that the terms of a partial one stay apart.
wire::FillT Snapshot::restore_on(int rank, const Roster& now) const {
  FillOrders orders(now);
  for (const auto& [handle, held] : values_) {
    if (!held.placement.mesh.contains(rank)) continue;
    const TensorType type{held.type.dtype, piece_shape(held.type, held.placement, rank)};
    const Stored::Part part{whole_region(type.shape), nullptr, 0, copies_of(handle, original_of(held.placement, rank))};
    orders.add(handle, {type, {{{1}, rank}, {Sbp::broadcast()}}, held.weight},
               {.type = type, .parts = {part}, .what = kWhat});
  }
  return std::move(orders.by_node()[now.node_of(rank)]);
}

Stored Snapshot::stored(Handle handle) const {
  const auto& [type, placement, weight, parked] = values_.at(handle);
  Stored whole{type, {}, reduction_of(placement.layout), kWhat};
  for (const int rank : originals_in(placement)) {
    whole.parts.push_back({piece_of(type.shape, placement.layout, placement.mesh, rank), nullptr, 0,
                           copies_of(handle, rank), term_of(placement, rank)});
  }
  return whole;
}

}  // namespace meshwright
