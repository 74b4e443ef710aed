#pragma once

#include <array>
#include <span>

#include "ir/layout.h"

namespace meshwright {

enum class BoxingKind : uint8_t {
  kSlice,          // broadcast to split
  kMask,           // broadcast to partial: one rank keeps the value, the others a neutral term
  kPad,            // split to partial: neutral terms around the rank's own piece
  kAllGather,      // split to broadcast
  kAllToAll,       // split to another split
  kReduceScatter,  // partial to split
  kAllReduce,      // partial to broadcast
  kSend,           // the intersecting slices, between any layouts and meshes; it reduces nothing
  kFetch,          // from the next tier of memory to the device
  kOffload,        // the other way
};

// It joins a lane, and runs beside the computing.
constexpr bool communicates(BoxingKind kind) { return kind >= BoxingKind::kAllGather; }
constexpr bool crosses_tiers(BoxingKind kind) { return kind >= BoxingKind::kFetch; }
const char* name_of(BoxingKind kind);

// The boxings that lead from one layout to another on the same mesh. What shrinks a value comes first, from the inner
// and faster axes outwards, and what grows it comes last. It allocates nothing, as the search prices millions.
class Hops {
 public:
  // Before the first hop.
  Hops(const Layout& from, const Layout& to, const Mesh& mesh);

  // Takes the next hop. False when the value lies as it should, though perhaps under another name.
  bool next();
  BoxingKind kind() const { return kind_; }
  int axis() const { return axis_; }
  std::span<const Sbp> before() const { return std::span(before_).first(axes_); }
  std::span<const Sbp> after() const { return std::span(now_).first(axes_); }

 private:
  using States = std::array<Sbp, kMostAxes>;

  bool disturbs_inner_axes(size_t axis) const;
  bool take(BoxingKind kind, size_t axis, const Sbp& state);

  size_t axes_;
  States before_;
  States now_;
  States goal_;
  BoxingKind kind_ = BoxingKind::kSlice;
  int axis_ = 0;
};

}  // namespace meshwright
