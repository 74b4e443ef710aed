#pragma once

#include "planner/choosing/choice.h"
#include "planner/choosing/strategy_cache.h"

namespace meshwright {

struct StepQuestion {
  const std::vector<StepSegment>& segments;
  const std::vector<StepTrace::Link>& links;
  const Conditions& conditions;
  std::optional<Candidate> mesh;  // The one that the weights are to stay on.
  bool may_move_weights = true;   // If the step does not fit there.
  // Either may be empty. One gives a strategy to follow in place of a search, or null. The other measures the kernels'
  // scratch memory into the conditions' table, and says whether that has changed any figure.
  std::function<const CachedStrategy*(const Space&)> find_cached;
  std::function<bool(const Plan&)> measure_scratch;
};

struct StepAnswer {
  std::unique_ptr<Space> space;
  Choice choice;  // The leanest, unless it fits.
  bool fits = false;
  bool keeps_mesh = false;
  bool searched = false;
};

// It keeps no state, so equal questions get equal answers. `step` is the question's segments, joined.
StepAnswer plan_one_step(Step step, const StepQuestion& question, Stopwatch& watch);

// Measuring scratch memory takes about as long as running each kind of op once, which is worth it only then.
bool is_near_limit(const StepPlan& plan, const Conditions& conditions);

// With no search, on the question's mesh. The plan may not fit.
StepPlan follow(Step step, const CachedStrategy& strategy, const StepQuestion& question, Stopwatch& watch);

}  // namespace meshwright
