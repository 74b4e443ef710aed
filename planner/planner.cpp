#include "planner/planner.h"

#include "planner/boxing.h"
#include "planner/lifetimes.h"
#include "planner/order.h"
#include "planner/rewrite.h"
#include "planner/schedule.h"
#include "planner/specialise.h"
#include "planner/verify.h"

namespace meshwright {

SegmentPlanner::SegmentPlanner(const Graph& graph, const Hardware& hardware, const Pins& pins)
    : graph_(order_epilogue(rewrite(graph))),
      costs_(hardware),
      pins_(pins),
      analysis_(analyse(graph_, hardware.ranks)) {}

Planned SegmentPlanner::plan(const Placements& placements) {
  require(placements.size() == graph_.inputs.size(), "the graph has ", graph_.inputs.size(), " inputs, but ",
          placements.size(), " layouts were given");
  Placements fixed = placements;
  for (size_t index = 0; index < fixed.size(); ++index) {
    if (graph_.inputs[index].successor >= 0) fixed[index].reset();
  }
  const bool searched = !strategies_.contains(fixed);
  if (searched) strategies_[fixed] = find_strategy(graph_, analysis_, placements, pins_, costs_);
  const Strategy& strategy = strategies_.at(fixed);

  Program program = insert_boxing(graph_, strategy, placements, costs_);
  program = schedule(program);
  program = mark_lifetimes(std::move(program));
  Plan plan = specialise(program, analysis_, strategy);
  verify(plan);

  PlanSummary summary = summarise(graph_, analysis_, strategy, plan, costs_);
  return {std::move(plan), std::move(summary), strategy.notices, searched};
}

}  // namespace meshwright
