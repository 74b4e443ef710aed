#pragma once

#include "planner/planner.h"
#include "tests/support.h"

namespace meshwright {

inline Hardware unfused(Hardware hardware = {}) {
  hardware.capabilities = {.fuses = false, .channels_last = false};
  return hardware;
}

// For a graph whose inputs are all uploads.
inline Planned plan_of(const Graph& graph, const Hardware& hardware, const Pins& pins = {}) {
  Planner planner(hardware, pins);
  planner.add_segment(0, graph);
  return planner.plan(0, std::vector<Placement>(graph.inputs.size()));
}

// Visits the actions of one kind that a run executes, once for each micro-batch that does.
template <class Action, class Visit>
void for_each_run(const Plan& plan, Visit visit) {
  for (const Stage& stage : plan.stages) {
    for (Cursor at(stage, plan.micro_batches); !at.done(); at.advance()) {
      if (const auto* action = std::get_if<Action>(&at.instruction().action)) visit(*action, stage, at.micro_batch());
    }
  }
}

// How many values a run converts in one of these ways.
inline int count_conversions(const Plan& plan, std::initializer_list<BoxingKind> kinds) {
  int count = 0;
  for_each_run<Boxing>(plan, [&](const Boxing& boxing, const Stage&, int) {
    if (std::ranges::count(kinds, boxing.kind) > 0) count += static_cast<int>(boxing.conversions.size());
  });
  return count;
}

}  // namespace meshwright
