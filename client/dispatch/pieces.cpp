#include "client/dispatch/pieces.h"

namespace meshwright {

Slice slice_on(const TensorType& type, const Placement& placement, int rank) {
  return {whole_region(type.shape), piece_of(type.shape, placement.layout, placement.mesh, rank), type.dtype};
}

Blob cut_piece(const TensorType& type, const Placement& placement, int rank, const Blob& whole) {
  const Slice slice = slice_on(type, placement, rank);
  if (const std::optional<size_t> offset = slice.contiguous_offset()) return whole.part(*offset, slice.bytes());
  Blob piece = Blob::allocate(slice.bytes());
  slice.pack(whole.bytes.data(), piece.bytes.data());
  return piece;
}

Terms join_pieces(const TensorType& type, const Placement& placement, const std::map<int, Blob>& pieces) {
  Terms whole{{}, reduction_of(placement.layout)};
  whole.terms.resize(term_of(placement, placement.mesh.first + placement.mesh.ranks() - 1) + 1);
  for (const auto& [rank, piece] : pieces) {
    Blob& term = whole.terms[term_of(placement, rank)];
    if (whole.terms.size() == pieces.size()) {
      term = piece;
      continue;
    }
    if (!term.owner) term = Blob::allocate(type.bytes());
    slice_on(type, placement, rank).unpack(piece.bytes.data(), term.bytes.data());
  }
  return whole;
}

}  // namespace meshwright
