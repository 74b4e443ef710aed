#pragma once

#include <functional>
#include <map>

#include "comm/control/message.h"
#include "ir/region.h"

// Whole values in the script's process, and their pieces on ranks.
namespace meshwright {

// A whole value, dense: one term, or for a partial value several.
struct Terms {
  std::vector<Blob> terms;
  Reduction reduction = Reduction::kSum;
};
// The client library has no arithmetic of its own.
struct Arithmetic {
  std::function<Blob(const TensorType&, const Terms&)> combine;
  std::function<Blob(const Blob&, DType from, DType to)> cast;
};

Slice slice_on(const TensorType& type, const Placement& placement, int rank);
Blob cut_piece(const TensorType& type, const Placement& placement, int rank, const Blob& whole);
// From the piece of each original.
Terms join_pieces(const TensorType& type, const Placement& placement, const std::map<int, Blob>& pieces);

}  // namespace meshwright
