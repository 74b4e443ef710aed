#pragma once

#include "ir/sizing.h"
#include "planner/choosing/step_planning.h"

namespace meshwright {

// A family of segments, which differ only in their sizes.
struct SegmentFamily {
  Graph recorded;  // Any one member, before the graph passes.
  Sizing sizing;

  // After the graph passes. Nothing if there can be no such member.
  std::optional<Graph> member(const Ints& sizes) const;
};

// How a plan follows a run's sizes.
struct PlanSizing {
  Sizing placements;
  std::vector<Sizing> stages;  // Each for the plan with that stage alone. None if it holds for one set of sizes only.

  static PlanSizing only_for(const Ints& sizes);
  // 11 now, up to 179
  std::string describe(const Ints& sizes) const;
};

struct RangedPlan {
  SegmentPlan segment;  // At the upper bound, for which its memory is laid out.
  PlanSizing sizing;
};

// Makes the choices of `exact`, which was planned for `sizes`, hold for all sizes up to a bound.
//
// The passes know nothing of ranges. They lower the segment at the bound and at two other sizes, and each number in
// which those plans differ must then be a formula of the sizes. Nothing if they differ in more than that, or if no
// bound fits.
std::optional<RangedPlan> plan_for_range(const SegmentFamily& family, const Ints& sizes, const StepAnswer& exact,
                                         const StepQuestion& question, Stopwatch& watch);

}  // namespace meshwright
