#pragma once

#include <vector>

#include "autoparallel/analysis/step_analysis.h"
#include "ir/hardware.h"

namespace meshwright {

// A step laid along its forward pass. Each op of that pass has a position. A backward op shares that of the op whose
// gradient it computes, an update that of its gradient, and a second forward pass those of the first. Whatever only
// feeds others goes with its first user. A pipeline's stages are stretches of positions.
struct ForwardOrder {
  struct Position {
    int op = 0;
    bool layer = false;         // Its op is a matmul or convolution with a weight.
    double seconds = 0;         // Of all the ops there, on one device.
    double crossing_bytes = 0;  // Of the values that a cut just before it would have to send, either way.
  };

  std::vector<Position> positions;
  std::vector<int> position_of;  // By op.

  int layers() const;
};

ForwardOrder lay_out(const StepAnalysis& analysis, const Rates& rates);

// Gives each op whose number is still -1 the least among its users', or failing that the greatest among its sources'.
void float_to_users(const StepAnalysis& analysis, std::vector<int>& numbers);

}  // namespace meshwright
