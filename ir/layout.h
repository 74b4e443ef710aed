#pragma once

#include <cstdint>
#include <iosfwd>
#include <vector>

#include "ir/tensor_type.h"

namespace meshwright {

// How the pieces of a partial value combine.
enum class Reduction : uint8_t { kSum, kMax, kMin };

// A value's state on one mesh axis: split, broadcast or partial.
//
// A split sees dimension `dim` as [outer, extent, rest] and deals out the middle factor. It is strided when
// outer > 1, and uneven when the ranks do not divide `extent`. A value that lies whole on one rank is a split of one
// item, which that rank takes.
struct Sbp {
  enum class Kind : uint8_t { kBroadcast, kSplit, kPartial };

  Kind kind = Kind::kBroadcast;
  Reduction reduction = Reduction::kSum;
  int16_t sole = -1;  // That rank's place on the axis, which is then the mesh's only one.
  int dim = 0;
  int64_t outer = 0;
  int64_t extent = 0;

  static Sbp broadcast() { return {}; }
  static Sbp partial(Reduction reduction = Reduction::kSum) { return {Kind::kPartial, reduction}; }
  static Sbp split(int dim, int64_t outer, int64_t extent) {
    return {Kind::kSplit, Reduction::kSum, -1, dim, outer, extent};
  }
  static Sbp only_on(int place) { return {Kind::kSplit, Reduction::kSum, static_cast<int16_t>(place), 0, 1, 1}; }

  bool is_broadcast() const { return kind == Kind::kBroadcast; }
  bool is_split() const { return kind == Kind::kSplit; }
  bool is_partial() const { return kind == Kind::kPartial; }
  bool is_sole() const { return sole >= 0; }
  auto operator<=>(const Sbp&) const = default;
};

// One state for each mesh axis. Axes that split the same factor nest in mesh order.
using Layout = std::vector<Sbp>;

constexpr size_t kMostAxes = 3;

// The ranks from `first` on, row-major over the axes. Each stage of a pipeline is a mesh.
struct Mesh {
  std::vector<int> axes;
  int first = 0;

  int ranks() const;
  bool contains(int rank) const { return rank >= first && rank < first + ranks(); }
  // The distance between neighbours along `axis`.
  int stride(size_t axis) const;
  int coordinate(int rank, size_t axis) const { return (rank - first) / stride(axis) % axes[axis]; }
  auto operator<=>(const Mesh&) const = default;
};

// Where a value lies. Without axes, it is still in the script's process.
struct Placement {
  Mesh mesh;
  Layout layout;

  bool resident() const { return !layout.empty(); }
  auto operator<=>(const Placement&) const = default;
};

struct Run {
  int64_t start = 0;
  int64_t length = 0;

  int64_t end() const { return start + length; }
  bool operator==(const Run&) const = default;
};

// Share `index` of `extent` items dealt to `parts` takers. Earlier shares are the larger, so share 0 is never empty.
Run share_of(int64_t extent, int parts, int index);

// Whether two states give every one of `ranks` ranks the same elements, as 4 of 4x6 and 24 of 24 do on two.
bool same_placement(const Sbp& a, const Sbp& b, int ranks);

// Whether two axes may have these states at once: splits must be of one factor, or of factors that do not overlap.
bool compatible(const Sbp& a, const Sbp& b);

// Throws unless `layout` has one state per axis, and each split names a factor of `shape`.
void validate(const Layout& layout, const Shape& shape, const Mesh& mesh);

// B, P(sum), On(2), S(1:60), or S(1:3x60) for a split with outer = 3.
std::ostream& operator<<(std::ostream& out, const Sbp& sbp);
std::ostream& operator<<(std::ostream& out, const Layout& layout);
// ranks 4-7
std::ostream& operator<<(std::ostream& out, const Mesh& mesh);

}  // namespace meshwright
