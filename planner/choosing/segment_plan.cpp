#include "planner/choosing/segment_plan.h"

#include <algorithm>

namespace meshwright {

int64_t Conditions::held_on(const Mesh& mesh) const {
  return held_bytes.empty() || pins.may_offload()
             ? 0
             : std::ranges::max(std::span(held_bytes).subspan(mesh.first, mesh.ranks()));
}

int64_t SegmentPlan::peak_bytes() const { return std::ranges::max_element(footprints, {}, &Footprint::total)->total(); }

}  // namespace meshwright
