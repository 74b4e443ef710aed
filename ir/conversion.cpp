#include "ir/conversion.h"

#include <algorithm>

namespace meshwright {
namespace {

// Between two kinds of partial value it is the all-reduce that must come first.
BoxingKind kind_between(const Sbp& from, const Sbp& to) {
  if (from.is_broadcast()) return to.is_split() ? BoxingKind::kSlice : BoxingKind::kMask;
  if (from.is_partial()) return to.is_split() ? BoxingKind::kReduceScatter : BoxingKind::kAllReduce;
  if (to.is_split()) return BoxingKind::kAllToAll;
  return to.is_broadcast() ? BoxingKind::kAllGather : BoxingKind::kPad;
}

}  // namespace

const char* name_of(BoxingKind kind) {
  constexpr std::array kNames = {"slice",          "mask",       "pad",  "all_gather", "all_to_all",
                                 "reduce_scatter", "all_reduce", "send", "fetch",      "offload"};
  return kNames.at(static_cast<size_t>(kind));
}

Hops::Hops(const Layout& from, const Layout& to, const Mesh& mesh) : axes_(from.size()) {
  std::ranges::copy(from, now_.begin());
  std::ranges::copy(to, goal_.begin());
  for (size_t axis = 0; axis < axes_; ++axis) {
    if (from[axis] == to[axis] || !same_placement(from[axis], to[axis], mesh.axes[axis])) continue;
    auto shares_dim = [&](const Sbp& state) { return state.is_split() && state.dim == from[axis].dim; };
    const bool alone = std::ranges::count_if(from, shares_dim) == 1 && std::ranges::count_if(to, shares_dim) == 1;
    if (alone) goal_[axis] = from[axis];
  }
}

// An inner axis that splits the same factor deals out this one's share, so the two cannot change apart.
bool Hops::disturbs_inner_axes(size_t axis) const {
  for (size_t inner = axis + 1; inner < axes_; ++inner) {
    if (now_[inner].is_split() && (now_[inner] == now_[axis] || now_[inner] == goal_[axis])) return true;
  }
  return false;
}

bool Hops::take(BoxingKind kind, size_t axis, const Sbp& state) {
  kind_ = kind;
  axis_ = static_cast<int>(axis);
  now_[axis] = state;
  return true;
}

bool Hops::next() {
  using enum BoxingKind;
  if (now_ == goal_) return false;
  before_ = now_;
  auto is = [&](size_t axis, BoxingKind kind) {
    return now_[axis] != goal_[axis] && kind_between(now_[axis], goal_[axis]) == kind;
  };
  // An inner axis waits for an outer one that is yet to split the same factor.
  auto is_early = [&](size_t axis) {
    for (size_t outer = 0; outer < axis; ++outer) {
      if (goal_[axis].is_split() && goal_[outer] == goal_[axis] && now_[outer] != goal_[outer]) return true;
    }
    return false;
  };
  for (const BoxingKind kind : {kSlice, kReduceScatter, kAllToAll, kAllReduce, kAllGather}) {
    for (size_t step = 0; step < axes_; ++step) {
      const size_t axis = kind == kAllGather ? step : axes_ - 1 - step;
      if (!is(axis, kind) || disturbs_inner_axes(axis) || is_early(axis)) continue;
      return take(kind, axis, kind == kAllReduce ? Sbp::broadcast() : goal_[axis]);
    }
  }
  bool only_terms_left = true;
  for (size_t axis = 0; axis < axes_; ++axis) {
    if (now_[axis] == goal_[axis]) continue;
    if (now_[axis].is_partial()) return take(kAllReduce, axis, Sbp::broadcast());
    only_terms_left = only_terms_left && goal_[axis].is_partial();
  }
  for (size_t axis = axes_; only_terms_left && axis-- > 0;) {
    if (now_[axis] == goal_[axis] || disturbs_inner_axes(axis)) continue;
    return take(kind_between(now_[axis], goal_[axis]), axis, goal_[axis]);
  }
  for (size_t axis = 0; axis < axes_; ++axis) {
    if (now_[axis] != goal_[axis]) take(kSend, axis, goal_[axis].is_partial() ? Sbp::broadcast() : goal_[axis]);
  }
  axis_ = 0;
  return true;
}

}  // namespace meshwright
