#pragma once

#include "planner/choosing/space.h"
#include "planner/choosing/trials.h"

namespace meshwright {

// The fastest plan that fits the devices' memory, or else what choose_leanest gives. Candidates are searched in the
// order of a lower bound on their time, and the most promising are lowered and compared by their forecasts. The effort
// is a count of candidates, so equal questions get equal answers. With `random_plan` pinned the choice is any legal
// one.
Choice choose(Space& space, const Conditions& conditions, Stopwatch& watch);

// The best of the plans that give up any amount of time for memory. Which plans those are does not depend on the limit,
// so `choose` finds one that fits whenever the limit is as large as the smallest of them.
Choice choose_leanest(Space& space, const Conditions& conditions, Stopwatch& watch);

}  // namespace meshwright
