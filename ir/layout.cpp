#include "ir/layout.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "base/error.h"

namespace meshwright {

int Mesh::ranks() const { return std::accumulate(axes.begin(), axes.end(), 1, std::multiplies<>()); }

int Mesh::stride(size_t axis) const {
  return std::accumulate(axes.begin() + static_cast<ptrdiff_t>(axis) + 1, axes.end(), 1, std::multiplies<>());
}

Run share_of(int64_t extent, int parts, int index) {
  const int64_t each = extent / parts;
  const int64_t spare = extent % parts;
  return {index * each + std::min<int64_t>(index, spare), each + (index < spare ? 1 : 0)};
}

bool same_placement(const Sbp& a, const Sbp& b, int ranks) {
  if (a == b) return true;
  return a.is_split() && b.is_split() && a.dim == b.dim && a.outer == b.outer && a.extent % ranks == 0 &&
         b.extent % ranks == 0;
}

bool compatible(const Sbp& a, const Sbp& b) {
  if (a.is_partial() && b.is_partial()) return a.reduction == b.reduction;
  if (!a.is_split() || !b.is_split() || a.dim != b.dim || a == b) return true;
  return b.outer % (a.outer * a.extent) == 0 || a.outer % (b.outer * b.extent) == 0;
}

void validate(const Layout& layout, const Shape& shape, const Mesh& mesh) {
  require(layout.size() == mesh.axes.size(), "layout ", layout, " is not for a mesh of ", mesh.axes.size(), " axes");
  for (const Sbp& sbp : layout) {
    if (sbp.is_sole() && (sbp != Sbp::only_on(sbp.sole) || layout.size() > 1 || sbp.sole >= mesh.axes[0]))
      fail(sbp, " names no rank of a mesh of ", join(mesh.axes, " x "));
    if (!sbp.is_split()) continue;
    const bool fits = sbp.dim >= 0 && sbp.dim < std::ssize(shape) && sbp.outer > 0 && sbp.extent > 0 &&
                      shape[sbp.dim] % (sbp.outer * sbp.extent) == 0;
    if (!fits) fail(sbp, " names no factor of the shape [", join(shape), "]");
  }
}

std::ostream& operator<<(std::ostream& out, const Sbp& sbp) {
  constexpr std::array kReductions = {"sum", "max", "min"};
  if (sbp.is_broadcast()) return out << 'B';
  if (sbp.is_partial()) return out << "P(" << kReductions.at(static_cast<size_t>(sbp.reduction)) << ')';
  if (sbp.is_sole()) return out << "On(" << sbp.sole << ')';
  out << "S(" << sbp.dim << ':';
  if (sbp.outer != 1) out << sbp.outer << 'x';
  return out << sbp.extent << ')';
}

std::ostream& operator<<(std::ostream& out, const Layout& layout) { return out << join(layout, ","); }

std::ostream& operator<<(std::ostream& out, const Mesh& mesh) {
  if (mesh.ranks() == 1) return out << "rank " << mesh.first;
  return out << "ranks " << mesh.first << '-' << mesh.first + mesh.ranks() - 1;
}

}  // namespace meshwright
