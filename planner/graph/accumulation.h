#pragma once

#include <optional>
#include <string>

#include "autoparallel/analysis/step_analysis.h"

namespace meshwright {

struct Chained {
  std::optional<Step> step;
  std::string obstacle;       // Why there is no step, or why some of its work stayed out of the micro-batches.
  double left_out_share = 0;  // Of the work that the batch divides.
  int64_t rows = 0;           // The most that an op in the micro-batches divides.
};

// Lays the batch out in time. The ops that work on it run once in each micro-batch, on a slice or towards a term
// of a sum, between enter_micro_batch and leave_micro_batch ops. An op that needs what has left the micro-batches
// follows them all. The result holds for any number of micro-batches.
Chained chain_micro_batches(const StepAnalysis& analysis);

// Lays only the ops in `stretch` out in time, along whichever of their loops has the most rows and indexes no weight.
// What comes before and after them runs once. There is no step unless all the stretch's work is in the micro-batches.
Chained chain_chunks(const StepAnalysis& analysis, const std::vector<bool>& stretch);

}  // namespace meshwright
