#pragma once

#include <vector>

#include "autoparallel/analysis/step_analysis.h"

namespace meshwright {

// The ops around a step's largest activation, such as a language model's output matmul, its loss and their gradients.
struct WidestStretch {
  std::vector<bool> ops;  // Those that touch a value of its size, and all between them.
  int64_t bytes = 0;      // Of that activation.
};

// Nothing if other matmuls lie between its forward and backward parts, as later layers do for a hidden one.
std::optional<WidestStretch> find_widest_stretch(const StepAnalysis& analysis);

}  // namespace meshwright
