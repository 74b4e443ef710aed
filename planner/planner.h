#pragma once

#include <map>

#include "autoparallel/search.h"
#include "planner/summary.h"

namespace meshwright {

struct Planned {
  Plan plan;
  PlanSummary summary;
  std::vector<std::string> notices;
  bool searched = false;  // False if an earlier strategy served.
};

// Plans one segment, as often as the layouts of its inputs change.
class SegmentPlanner {
 public:
  SegmentPlanner(const Graph& graph, const Hardware& hardware, const Pins& pins);

  // The plan is verified.
  Planned plan(const Placements& placements);

 private:
  Graph graph_;
  CostModel costs_;
  Pins pins_;
  Analysis analysis_;
  // A strategy depends only on the inputs that it cannot move.
  std::map<Placements, Strategy> strategies_;
};

}  // namespace meshwright
