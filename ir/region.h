#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "ir/layout.h"
#include "ir/stretch.h"

namespace meshwright {

// A set of a tensor's elements: for each dimension, ascending and disjoint runs of indices.
// A rank stores its region densely, in row-major order.
using Region = std::vector<std::vector<Run>>;

Region whole_region(const Shape& shape);
// The elements for which `rank` holds a value, or a term of it.
Region piece_of(const Shape& shape, const Layout& layout, const Mesh& mesh, int rank);
Shape piece_shape(const TensorType& type, const Placement& placement, int rank);
int64_t piece_bytes(const TensorType& type, const Placement& placement, int rank);
// The first of the ranks that hold the same piece as this one.
int original_of(const Placement& placement, int rank);
// The ranks that are their own originals.
std::vector<int> originals_in(const Placement& placement);
// For a partial value: which of its terms the rank holds a piece of.
int term_of(const Placement& placement, int rank);
Reduction reduction_of(const Layout& layout);
// The elements that `split` deals to one of `micro_batches` micro-batches: every micro-batches-th item of its factor.
// Dealt in this way, a micro-batch is the same rows in every layout, and takes an even part of each rank's piece.
Region micro_batch_of(const Shape& shape, const Sbp& split, int micro_batch, int micro_batches);
Region intersect(const Region& a, const Region& b);
Shape shape_of(const Region& region);
// Renumbers `part` by position within `piece`, which must contain it.
std::vector<Run> positions_in(const std::vector<Run>& piece, const std::vector<Run>& part);

// Where the elements of `part` lie in the dense storage of `piece`, which must contain them.
class Slice {
 public:
  Slice(const Region& piece, const Region& part, DType dtype);

  size_t bytes() const { return bytes_; }
  // The byte offset of the part if it is one unbroken stretch, which can then travel without a copy.
  std::optional<size_t> contiguous_offset() const;
  // Gives `visit` the offset and length of each unbroken stretch, in order.
  template <class Visit>
  void for_each_stretch(Visit visit) const {
    for (int64_t position = 0; position < static_cast<int64_t>(bytes_);) {
      const Stretch<int64_t> stretch = locate(table_.data(), position);
      visit(Run{stretch.offset, stretch.length});
      position += stretch.length;
    }
  }
  void pack(const std::byte* piece, std::byte* packed) const;
  void unpack(const std::byte* packed, std::byte* piece) const;

  // For `locate`. Trailing dimensions that are taken whole are folded into the innermost axis's stride.
  const std::vector<int64_t>& table() const { return table_; }
  size_t piece_bytes() const { return piece_bytes_; }
  // A power of two that divides every stretch's offset and length.
  size_t grain() const { return grain_; }

 private:
  std::vector<int64_t> table_;
  size_t bytes_ = 0;
  size_t piece_bytes_ = 0;
  size_t grain_ = 1;
};

}  // namespace meshwright
