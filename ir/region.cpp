#include "ir/region.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

namespace meshwright {
namespace {

void append(std::vector<Run>& runs, Run run) {
  if (run.length <= 0) return;
  if (!runs.empty() && runs.back().end() == run.start) {
    runs.back().length += run.length;
  } else {
    runs.push_back(run);
  }
}

std::vector<Run> common_runs(const std::vector<Run>& a, const std::vector<Run>& b) {
  std::vector<Run> common;
  for (auto i = a.begin(), j = b.begin(); i != a.end() && j != b.end();) {
    const int64_t start = std::max(i->start, j->start);
    append(common, {start, std::min(i->end(), j->end()) - start});
    ++(i->end() < j->end() ? i : j);
  }
  return common;
}

int64_t total_length(const std::vector<Run>& runs) {
  int64_t total = 0;
  for (const Run& run : runs) total += run.length;
  return total;
}

}  // namespace

std::vector<Run> positions_in(const std::vector<Run>& piece, const std::vector<Run>& part) {
  std::vector<Run> positions;
  auto home = piece.begin();
  int64_t skipped = 0;
  for (const Run& run : part) {
    for (; home->end() <= run.start; ++home) skipped += home->length;
    append(positions, {skipped + run.start - home->start, run.length});
  }
  return positions;
}

Region whole_region(const Shape& shape) {
  Region region(shape.size());
  for (size_t dim = 0; dim < shape.size(); ++dim) append(region[dim], {0, shape[dim]});
  return region;
}

Region piece_of(const Shape& shape, const Layout& layout, const Mesh& mesh, int rank) {
  std::map<Sbp, Run> shares;
  for (size_t axis = 0; axis < layout.size(); ++axis) {
    if (!layout[axis].is_split()) continue;
    Run& held = shares.try_emplace(layout[axis], Run{0, layout[axis].extent}).first->second;
    const int place = mesh.coordinate(rank, axis);
    const Run share = layout[axis].is_sole() ? Run{0, place == layout[axis].sole ? 1 : 0}
                                             : share_of(held.length, mesh.axes[axis], place);
    held = {held.start + share.start, share.length};
  }
  Region region = whole_region(shape);
  for (const auto& [split, share] : shares) {
    const int64_t inner = shape[split.dim] / (split.outer * split.extent);
    std::vector<Run> runs;
    for (int64_t block = 0; block < split.outer; ++block) {
      append(runs, {(block * split.extent + share.start) * inner, share.length * inner});
    }
    region[split.dim] = common_runs(region[split.dim], runs);
  }
  return region;
}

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

int64_t piece_bytes(const TensorType& type, const Placement& placement, int rank) {
  return product(piece_shape(type, placement, rank)) * item_size(type.dtype);
}

int term_of(const Placement& placement, int rank) {
  int term = 0;
  for (size_t axis = 0; axis < placement.layout.size(); ++axis) {
    if (placement.layout[axis].is_partial())
      term = term * placement.mesh.axes[axis] + placement.mesh.coordinate(rank, axis);
  }
  return term;
}

Reduction reduction_of(const Layout& layout) {
  const auto partial = std::ranges::find_if(layout, &Sbp::is_partial);
  return partial == layout.end() ? Reduction::kSum : partial->reduction;
}

Region micro_batch_of(const Shape& shape, const Sbp& split, int micro_batch, int micro_batches) {
  Region region = whole_region(shape);
  region[split.dim].clear();
  const int64_t inner = shape[split.dim] / (split.outer * split.extent);
  for (int64_t block = 0; block < split.outer; ++block) {
    for (int64_t item = micro_batch; item < split.extent; item += micro_batches) {
      append(region[split.dim], {(block * split.extent + item) * inner, inner});
    }
  }
  return region;
}

Region intersect(const Region& a, const Region& b) {
  Region common(a.size());
  for (size_t dim = 0; dim < a.size(); ++dim) common[dim] = common_runs(a[dim], b[dim]);
  return common;
}

Shape shape_of(const Region& region) {
  Shape shape(region.size());
  std::transform(region.begin(), region.end(), shape.begin(), total_length);
  return shape;
}

Slice::Slice(const Region& piece, const Region& part, DType dtype) : bytes_(TensorType{dtype, shape_of(part)}.bytes()) {
  if (bytes_ == 0) return;
  table_ = {0};
  int64_t stride = item_size(dtype);
  int64_t low_bits = 0;
  auto add_axis = [&](const std::vector<Run>& runs) {
    table_.insert(table_.end(), {stride, total_length(runs), std::ssize(runs)});
    int64_t before = 0;
    for (const Run& run : runs) {
      table_.insert(table_.end(), {std::exchange(before, before + run.length), run.start});
      low_bits |= table_[0] == 0 ? (run.start | run.length) * stride : stride;
    }
    ++table_[0];
  };
  for (size_t dim = piece.size(); dim-- > 0;) {
    if (table_[0] > 0 || part[dim] != piece[dim]) add_axis(positions_in(piece[dim], part[dim]));
    stride *= total_length(piece[dim]);
  }
  if (table_[0] == 0) add_axis({{0, 1}});
  piece_bytes_ = stride;
  grain_ = low_bits & -low_bits;
}

std::optional<size_t> Slice::contiguous_offset() const {
  if (bytes_ == 0) return 0;
  const Stretch<size_t> first = locate(table_.data(), size_t{0});
  return first.length == bytes_ ? std::optional(first.offset) : std::nullopt;
}

void Slice::pack(const std::byte* piece, std::byte* packed) const {
  for_each_stretch(
      [&](Run run) { std::memcpy(std::exchange(packed, packed + run.length), piece + run.start, run.length); });
}

void Slice::unpack(const std::byte* packed, std::byte* piece) const {
  for_each_stretch(
      [&](Run run) { std::memcpy(piece + run.start, std::exchange(packed, packed + run.length), run.length); });
}

}  // namespace meshwright
