#pragma once

#include <string>
#include <vector>

#include "autoparallel/cost_model.h"
#include "autoparallel/options.h"

namespace meshwright {

struct Strategy {
  std::vector<Signature> signatures;  // By op.
  // By graph input: where an upload is sent, and where a successor must end.
  std::vector<Sbp> inputs;
  std::vector<std::string> notices;
};

// The strategy with the least predicted time that the search can find, or with `pins.random_plan` any legal one.
Strategy find_strategy(const Graph& graph, const Analysis& analysis, const Placements& placements, const Pins& pins,
                       const CostModel& costs);

}  // namespace meshwright
