#pragma once

#include <random>
#include <vector>

#include "autoparallel/search/candidate.h"
#include "planner/stages/forward_order.h"

namespace meshwright {

// The stage of each op. All ports of a slot have the same.
using Stages = std::vector<int>;

// How many stages the modules' pins call for. Throws if they run against the data flow.
int pinned_stages(const StepAnalysis& analysis, const ForwardOrder& forward_order);

// Cuts the forward order so that the stages take about equally long, sends included. It keeps to the modules' pins, and
// cuts so that the weights that are fixed in place are used where they lie.
Stages cut_stages(const StepAnalysis& analysis, const ForwardOrder& forward_order, const Candidate& candidate,
                  const Hardware& hardware);

// For a graph that is only part of a training step, or none: each op runs where its weight or its main input lies.
Stages follow_inputs(const StepAnalysis& analysis, const Candidate& candidate);

// Any cuts, and now and then an op on any stage at all.
Stages draw_stages(const StepAnalysis& analysis, const ForwardOrder& forward_order, const Candidate& candidate,
                   std::mt19937_64& random);

}  // namespace meshwright
