#include "client/recovery/snapshot.h"

#include <algorithm>

#include "client/dispatch/pieces.h"

namespace meshwright {

Snapshot::Snapshot(int64_t id, Roster roster, Holdings::Values values)
    : id_(id), roster_(std::move(roster)), values_(std::move(values)) {
  for (const auto& [handle, held] : values_) {
    std::map<std::pair<int, size_t>, std::vector<int>> holders;  // By original and node.
    for (int rank = held.placement.mesh.first; held.placement.mesh.contains(rank); ++rank)
      holders[{original_of(held.placement, rank), roster_.node_of(rank)}].push_back(rank);
    for (const auto& [key, ranks] : holders) {
      const int64_t bytes = product(piece_shape(held.type, held.placement, key.first)) * item_size(held.type.dtype);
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

wire::RestoreT Snapshot::restore_on(int rank) const {
  wire::RestoreT order;
  order.snapshot = id_;
  for (const auto& [handle, held] : values_) {
    if (!held.placement.mesh.contains(rank)) continue;
    const Place& place =
        *std::ranges::find(places_.at({handle, original_of(held.placement, rank)}), roster_.node_of(rank),
                           [&](const Place& each) { return roster_.node_of(each.file); });
    wire::SavedPieceT& piece = *order.pieces.emplace_back(std::make_unique<wire::SavedPieceT>());
    piece.handle = handle;
    piece.dtype = static_cast<uint8_t>(held.type.dtype);
    piece.shape = piece_shape(held.type, held.placement, rank);
    piece.weight = held.weight;
    piece.file = place.file;
    piece.offset = place.offset;
  }
  return order;
}

std::vector<std::pair<size_t, Message>> Snapshot::recall(Handle handle, const Roster& now) const {
  std::vector<std::pair<size_t, Message>> requests;
  for (const int original : originals_in(values_.at(handle).placement)) {
    std::vector<std::pair<size_t, const Place*>> sources;
    for (const Place& place : places_.at({handle, original})) {
      sources.emplace_back(roster_.node_of(place.file), &place);
      if (place.bytes == 0) sources.emplace_back(roster_.find(now.ids[0]).value(), &place);
      if (place.offset < orders_.at(place.file).replicated_bytes) sources.emplace_back(buddy_of(place.file), &place);
    }
    std::vector<Endpoint> gone;
    auto survives = [&](const auto& source) {
      gone.push_back(roster_.nodes[source.first]);
      return now.find(roster_.ids[source.first]).has_value();
    };
    const auto source = std::ranges::find_if(sources, survives);
    require(source != sources.end(), "a part of the last snapshot lay only on ", join(gone, " and "));
    wire::RecallT wanted;
    wanted.snapshot = id_;
    wanted.file = source->second->file;
    wanted.offset = source->second->offset;
    wanted.bytes = source->second->bytes;
    requests.emplace_back(*now.find(roster_.ids[source->first]), Message(wanted, original));
  }
  return requests;
}

}  // namespace meshwright
