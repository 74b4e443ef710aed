#pragma once

#include <map>
#include <string>

#include "autoparallel/search.h"
#include "ir/plan.h"

namespace meshwright {

struct PlanSummary {
  int ops = 0;
  double predicted_seconds = 0;
  int64_t predicted_peak_bytes = 0;        // Of the plan's own buffers, on the fullest rank.
  std::map<std::string, int> unsplit_ops;  // Those that run broadcast for want of a rule.
  std::map<std::string, int> conversions;  // By kind of boxing.
  std::string text;                        // A few lines for a person. Empty if the plan has no matmul-like work.
};

PlanSummary summarise(const Graph& graph, const Analysis& analysis, const Strategy& strategy, const Plan& plan,
                      const CostModel& costs);

}  // namespace meshwright
