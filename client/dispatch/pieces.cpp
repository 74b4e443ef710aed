#include "client/dispatch/pieces.h"

namespace meshwright {
namespace {

Slice slice_on(const TensorType& type, const Placement& placement, int rank) {
  return {whole_region(type.shape), piece_of(type.shape, placement.layout, placement.mesh, rank), type.dtype};
}

}  // namespace

int original_of(const Placement& placement, int rank) {
  const auto& [mesh, layout] = placement;
  int original = rank;
  for (size_t axis = 0; axis < layout.size(); ++axis) {
    if (layout[axis].is_broadcast()) original -= mesh.coordinate(rank, axis) * mesh.stride(axis);
  }
  return original;
}

std::vector<int> originals_in(const Placement& placement) {
  std::vector<int> ranks;
  for (int rank = placement.mesh.first; placement.mesh.contains(rank); ++rank) {
    if (original_of(placement, rank) == rank) ranks.push_back(rank);
  }
  return ranks;
}

Shape piece_shape(const TensorType& type, const Placement& placement, int rank) {
  return shape_of(piece_of(type.shape, placement.layout, placement.mesh, rank));
}

Blob cut_piece(const TensorType& type, const Placement& placement, int rank, const Blob& whole) {
  const Slice slice = slice_on(type, placement, rank);
  if (const std::optional<size_t> offset = slice.contiguous_offset()) return whole.part(*offset, slice.bytes());
  Blob piece = Blob::allocate(slice.bytes());
  slice.pack(whole.bytes.data(), piece.bytes.data());
  return piece;
}

Terms join_pieces(const TensorType& type, const Placement& placement, const std::map<int, Blob>& pieces) {
  Terms whole;
  auto term_of = [&](int rank) {
    int term = 0;
    for (size_t axis = 0; axis < placement.layout.size(); ++axis) {
      if (!placement.layout[axis].is_partial()) continue;
      term = term * placement.mesh.axes[axis] + placement.mesh.coordinate(rank, axis);
      whole.reduction = placement.layout[axis].reduction;
    }
    return term;
  };
  whole.terms.resize(term_of(placement.mesh.first + placement.mesh.ranks() - 1) + 1);
  for (const auto& [rank, piece] : pieces) {
    const Slice slice = slice_on(type, placement, rank);
    Blob& term = whole.terms[term_of(rank)];
    if (whole.terms.size() == pieces.size()) {
      term = piece;
      continue;
    }
    if (!term.owner) term = Blob::allocate(type.bytes());
    slice.unpack(piece.bytes.data(), term.bytes.data());
  }
  return whole;
}

}  // namespace meshwright
