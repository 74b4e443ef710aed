#include "client/dispatch/courier.h"

#include <algorithm>

#include "comm/control/message_parts.h"
#include "comm/control/shared_inputs.h"
#include "comm/files/parts.h"

namespace meshwright {

namespace {

constexpr size_t kMostKnownShares = 256;
// A larger value is read from each rank apart, as its daemon would have to copy the pieces.
constexpr int64_t kMostCollectedBytes = int64_t{1} << 16;

wire::UploadT upload_for(Handle handle, const Holdings::Held& value, int rank) {
  wire::UploadT upload;
  upload.handle = handle;
  upload.dtype = static_cast<uint8_t>(value.type.dtype);
  upload.shape = piece_shape(value.type, value.placement, rank);
  return upload;
}

// A Scatter or a Collect.
template <class Body>
Body order_for(Handle handle, const Holdings::Held& value) {
  Body order;
  order.handle = handle;
  order.type = wire_field(value.type);
  order.placement = wire_field(value.placement);
  return order;
}

}  // namespace

const std::vector<Courier::NodeShare>& Courier::shares_of(const Holdings::Held& value) {
  if (shares_.size() > kMostKnownShares) shares_.clear();
  std::vector<NodeShare>& shares = shares_[{value.type, value.placement}];
  if (!shares.empty()) return shares;
  std::set<std::pair<size_t, int>> seen;
  for (int rank = value.placement.mesh.first; value.placement.mesh.contains(rank); ++rank) {
    const size_t node = uplink_.roster().node_of(rank);
    if (!seen.emplace(node, original_of(value.placement, rank)).second) continue;
    const Slice piece = slice_on(value.type, value.placement, rank);
    if (shares.empty() || shares.back().node != node)
      shares.push_back({.node = node, .offset = piece.contiguous_offset()});
    NodeShare& share = shares.back();
    if (share.offset && piece.contiguous_offset() != *share.offset + share.bytes) share.offset.reset();
    share.bytes += share.pieces.emplace_back(piece).bytes();
  }
  return shares;
}

void Courier::upload(Handle handle, const Holdings::Held& value, const Upload& upload, std::vector<Blob>& lent) {
  if (upload.stored) {
    FillOrders orders(uplink_.roster());
    orders.add(handle, value, *upload.stored);
    for (auto& [node, order] : orders.by_node()) uplink_.send(node, Message(std::move(order)));
    return lent.push_back({upload.stored});
  }
  const bool is_shared = find_shared(upload.whole.bytes).has_value();
  const int devices = uplink_.roster().devices_per_node;
  for (const NodeShare& share : shares_of(value)) {
    if (!is_shared && share.bytes <= kTensorPartBytes) {
      scatter(handle, value, share, upload.whole);
      continue;
    }
    for (int rank = static_cast<int>(share.node) * devices; uplink_.roster().node_of(rank) == share.node; ++rank) {
      if (value.placement.mesh.contains(rank)) upload_piece(handle, value, rank, upload.whole, lent);
    }
  }
  if (value.weight) heap_.count(value.type.bytes());
}

void Courier::scatter(Handle handle, const Holdings::Held& value, const NodeShare& share, const Blob& whole) {
  const Blob pieces = share.offset ? whole.part(*share.offset, share.bytes) : Blob::allocate(share.bytes);
  for (size_t index = 0, done = 0; !share.offset && index < share.pieces.size(); done += share.pieces[index++].bytes())
    share.pieces[index].pack(whole.bytes.data(), pieces.bytes.data() + done);
  uplink_.send(share.node, Message(order_for<wire::ScatterT>(handle, value), -1, pieces));
  uplink_.pace(share.node, static_cast<int64_t>(share.bytes), value.weight);
}

void Courier::upload_piece(Handle handle, const Holdings::Held& value, int rank, const Blob& whole,
                           std::vector<Blob>& lent) {
  const Blob piece = cut_piece(value.type, value.placement, rank, whole);
  wire::UploadT upload = upload_for(handle, value, rank);
  if (const std::optional<wire::SharedPlace> place = find_shared(piece.bytes)) {
    upload.shared = std::make_unique<wire::SharedPlace>(*place);
    lent.push_back(piece);
  }
  const int64_t bytes = upload.shared ? 0 : std::ssize(piece.bytes);
  for (; upload.offset < std::max<int64_t>(bytes, 1); upload.offset += kTensorPartBytes) {
    const int64_t part = std::min(bytes - upload.offset, kTensorPartBytes);
    uplink_.send_to_rank(Message(upload, rank, piece.part(upload.offset, part)));
    uplink_.pace(uplink_.roster().node_of(rank), part, value.weight);
  }
}

void Courier::load(Handle handle, const Holdings::Held& value, const Stored& stored) {
  FillOrders orders(uplink_.roster());
  orders.add(handle, value, stored);
  for (auto& [node, order] : orders.by_node()) {
    order.may_refuse = !stored.is_on_shelves();
    uplink_.send(node, Message(std::move(order)));
  }
  if (stored.is_on_shelves()) return;
  for (const Message& answer : uplink_.await_answers(orders.by_node().size())) {
    for (const int rank : answer.as<wire::FilledT>()->refusing_ranks) stream_piece(handle, value, rank, stored);
  }
  for (const Stored::Part& part : stored.parts) part.file->require_unchanged();
}

void Courier::stream_piece(Handle handle, const Holdings::Held& value, int rank, const Stored& stored) {
  std::vector<FilePart> parts;
  for (const Stored::Part& part : stored.parts) {
    parts.push_back({part.region, [&part](int64_t offset, std::span<std::byte> into) {
                       try {
                         part.file->descriptor().read_at(part.offset + offset, into);
                       } catch (const Error& error) {
                         part.file->require_unchanged();
                         fail("cannot read ", part.file->identity().path, ": ", error.what());
                       }
                     }});
  }
  wire::UploadT upload = upload_for(handle, value, rank);
  const DType dtype = stored.type.dtype;
  const auto& [mesh, layout] = value.placement;
  for (const Region& chunk : chunks_of(piece_of(value.type.shape, layout, mesh, rank), dtype)) {
    Blob bytes = blob_outside_heap(product(shape_of(chunk)) * item_size(dtype));
    assemble(chunk, dtype, parts, bytes.bytes);
    if (dtype != value.type.dtype) bytes = arithmetic_.cast(bytes, dtype, value.type.dtype);
    uplink_.send_to_rank(Message(upload, rank, bytes));
    upload.offset += std::ssize(bytes.bytes);
    uplink_.pace(uplink_.roster().node_of(rank), std::ssize(bytes.bytes), true);
    heap_.count(std::ssize(bytes.bytes));
  }
}

Terms Courier::read(Handle handle, const Holdings::Held& value) {
  heap_.count(value.type.bytes());
  if (value.type.bytes() <= kMostCollectedBytes)
    return join_pieces(value.type, value.placement, collect(handle, value));
  std::map<int, int64_t> sizes;
  for (const int rank : originals_in(value.placement)) sizes[rank] = piece_bytes(value.type, value.placement, rank);
  return join_pieces(value.type, value.placement, uplink_.fetch(handle, sizes));
}

std::map<int, Blob> Courier::collect(Handle handle, const Holdings::Held& value) {
  const Roster& roster = uplink_.roster();
  const std::vector<int> originals = originals_in(value.placement);
  std::map<size_t, Blob> rest;  // By node.
  for (const int rank : originals) rest.try_emplace(roster.node_of(rank));
  std::optional<std::vector<Message>> answers = uplink_.take_overdue_pieces(handle);
  if (!answers) {
    for (const auto& entry : rest) uplink_.send(entry.first, Message(order_for<wire::CollectT>(handle, value)));
    answers = uplink_.await_pieces(handle, rest.size());
  }
  for (const Message& answer : *answers) rest[roster.node_of(answer.rank())] = answer.payload;
  const bool is_split = std::ranges::any_of(value.placement.layout, &Sbp::is_split);
  std::map<int, Blob> pieces;
  for (const int rank : originals) {
    Blob& left = rest[roster.node_of(rank)];
    const size_t bytes = is_split ? piece_bytes(value.type, value.placement, rank) : value.type.bytes();
    require(bytes <= left.bytes.size(), "rank ", rank, " sent a piece of the wrong size");
    pieces[rank] = left.part(0, bytes);
    left.bytes = left.bytes.subspan(bytes);
  }
  return pieces;
}

}  // namespace meshwright
