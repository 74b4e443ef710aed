#include "daemon/fan_out.h"

#include <algorithm>

#include "base/error.h"
#include "ir/region.h"

namespace meshwright {

std::vector<int> FanOut::ranks_in(const Mesh& mesh) const {
  std::vector<int> ranks;
  for (int rank = first_; rank < first_ + ranks_; ++rank) {
    if (mesh.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<Message> FanOut::spread(Message order) {
  if (const auto* scattering = order.as<wire::ScatterT>()) return scatter(*scattering, order.payload);
  if (const auto* collecting = order.as<wire::CollectT>()) return collect(*collecting);
  const auto* load = order.as<wire::LoadT>();
  if (load == nullptr && order.rank() >= 0) return {std::move(order)};
  std::vector<Message> orders;
  for (const int rank : ranks_in(load == nullptr ? Mesh{{ranks_}, first_} : Mesh{{load->ranks}, order.rank()}))
    orders.emplace_back(order).envelope.rank = rank;
  return orders;
}

std::vector<Message> FanOut::scatter(const wire::ScatterT& order, const Blob& pieces) const {
  const TensorType type = from_wire(*order.type);
  const Placement placement = from_wire(*order.placement);
  validate(placement.layout, type.shape, placement.mesh);
  wire::UploadT upload;
  upload.handle = order.handle;
  upload.dtype = order.type->dtype;
  std::vector<Message> uploads;
  std::map<int, Blob> by_original;
  size_t taken = 0;
  for (const int rank : ranks_in(placement.mesh)) {
    upload.shape = piece_shape(type, placement, rank);
    const auto [piece, is_new] = by_original.try_emplace(original_of(placement, rank));
    if (is_new) {
      const size_t bytes = product(upload.shape) * item_size(type.dtype);
      require(bytes <= pieces.bytes.size() - taken, "an upload's size does not match its shape");
      piece->second = pieces.part(std::exchange(taken, taken + bytes), bytes);
    }
    uploads.emplace_back(upload, rank, piece->second);
  }
  return uploads;
}

std::vector<Message> FanOut::collect(const wire::CollectT& order) {
  const TensorType type = from_wire(*order.type);
  const Placement placement = from_wire(*order.placement);
  validate(placement.layout, type.shape, placement.mesh);
  wire::FetchT fetch;
  fetch.handle = order.handle;
  std::vector<Message> fetches;
  for (const int rank : ranks_in(placement.mesh)) {
    fetch.bytes = piece_bytes(type, placement, rank);
    if (original_of(placement, rank) == rank) fetches.emplace_back(fetch, rank);
  }
  awaited_pieces_ = fetches.size();
  return fetches;
}

bool FanOut::is_last(wire::Body kind, int64_t run) {
  if (++heard_[{kind, run}] < ranks_) return false;
  heard_.erase({kind, run});
  return true;
}

std::optional<Message> FanOut::merge(Message answer) {
  wire::BodyUnion& body = answer.envelope.body;
  if (answer.kind() == wire::Body::Piece && awaited_pieces_ > 0) return merge_piece(std::move(answer));
  if (const auto* done = body.AsDone()) {
    if (!is_last(answer.kind(), done->run)) return std::nullopt;
    heard_.erase({wire::Body::Issued, done->run});  // A rank without a backward pass has not said that.
    wire::DoneT brief;                              // The figures are for the launcher.
    brief.run = done->run;
    return Message(brief, first_);
  }
  if (const auto* issued = body.AsIssued()) {
    if (!is_last(answer.kind(), issued->run)) return std::nullopt;
  } else if (auto* found = body.AsFound()) {
    all_found_ = all_found_ && found->found;
    if (!is_last(answer.kind())) return std::nullopt;
    found->found = std::exchange(all_found_, true);
  } else if (auto* filled = body.AsFilled()) {
    std::ranges::copy(filled->refusing_ranks, std::back_inserter(refusing_));
    if (!is_last(answer.kind())) return std::nullopt;
    filled->refusing_ranks = std::exchange(refusing_, {});
  } else {
    return answer;
  }
  answer.envelope.rank = first_;
  return answer;
}

std::optional<Message> FanOut::merge_piece(Message piece) {
  pieces_[piece.rank()] = std::move(piece.payload);
  if (--awaited_pieces_ > 0) return std::nullopt;
  Bytes all;
  for (const auto& entry : std::exchange(pieces_, {}))
    all.insert(all.end(), entry.second.bytes.begin(), entry.second.bytes.end());
  return Message(wire::PieceT(), first_, Blob::of(std::move(all)));
}

}  // namespace meshwright
