#include "client/recovery/snapshot.h"

#include <algorithm>
#include <set>

#include "comm/files/shelf_files.h"

namespace meshwright {
namespace {

constexpr const char* kWhat = "the last snapshot";

}  // namespace

Snapshot::Snapshot(int64_t id, Roster roster, Holdings::Values values, const Snapshot* last)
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
  std::vector<int64_t> bases;
  if (last != nullptr && last->is_copied_) (bases = last->bases()).push_back(last->id_);
  for (auto& [file, order] : orders_) {
    order.buddy = concat(roster_.nodes[buddy_of(file)]);
    order.may_be_base = last != nullptr;
    order.bases = bases;
  }
}

void Snapshot::note_uncopied(int file) {
  orders_.at(file).replicated_bytes = 0;
  is_copied_ = false;
}

void Snapshot::note_changes(int file, const std::vector<wire::Changed>& pieces) {
  for (const wire::Changed& piece : pieces) {
    changes_[{piece.handle(), file}] = piece;
    bytes_ -= piece.hole_bytes();
  }
}

std::vector<int64_t> Snapshot::bases() const {
  std::set<int64_t> ids;
  for (const auto& entry : changes_) ids.insert(entry.second.base());
  return {ids.lower_bound(0), ids.end()};
}

// A base was written by the same worker, and so lies on the same nodes.
Stored::Part Snapshot::part_of(Handle handle, int original, Region region) const {
  Stored::Part part{std::move(region)};
  for (const Place& place : places_.at({handle, original})) {
    const auto changed = changes_.find({handle, place.file});
    auto add = [&](size_t node) {
      Stored::Copy copy{roster_.ids[node], roster_.nodes[node], snapshot_name(id_, place.file), place.offset};
      if (changed != changes_.end()) {
        const wire::Changed& piece = changed->second;
        copy.changes = {piece.rows(), copy.name, copy.offset, piece.recipe_bytes()};
        if (piece.recipe_bytes() == 0)
          std::tie(copy.name, copy.offset) = std::pair(snapshot_name(piece.base(), place.file), piece.base_offset());
      }
      part.copies.push_back(std::move(copy));
    };
    add(roster_.node_of(place.file));
    if (place.offset < orders_.at(place.file).replicated_bytes) add(buddy_of(place.file));
  }
  return part;
}

// Each piece counts as a value of its own, so that the terms of a partial one stay apart.
wire::FillT Snapshot::restore_on(int rank, const Roster& now) const {
  FillOrders orders(now);
  for (const auto& [handle, held] : values_) {
    if (!held.placement.mesh.contains(rank)) continue;
    const TensorType type{held.type.dtype, piece_shape(held.type, held.placement, rank)};
    const Stored::Part part = part_of(handle, original_of(held.placement, rank), whole_region(type.shape));
    orders.add(handle, {type, {{{1}, rank}, {Sbp::broadcast()}}, held.weight},
               {.type = type, .parts = {part}, .what = kWhat});
  }
  return std::move(orders.by_node()[now.node_of(rank)]);
}

Stored Snapshot::stored(Handle handle) const {
  const auto& [type, placement, weight, parked] = values_.at(handle);
  Stored whole{type, {}, reduction_of(placement.layout), kWhat};
  for (const int rank : originals_in(placement)) {
    whole.parts.push_back(part_of(handle, rank, piece_of(type.shape, placement.layout, placement.mesh, rank)));
    whole.parts.back().term = term_of(placement, rank);
  }
  return whole;
}

}  // namespace meshwright
