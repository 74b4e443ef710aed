#pragma once

#include <functional>
#include <map>

#include "ir/plan.h"

namespace meshwright {

// At least what any rank needs to pack a boxing's parts, and to hold the terms that it receives.
int64_t boxing_scratch_bytes(const Plan& plan, const Boxing& boxing, bool has_collectives);

// Runs a plan of independent ops on a worker, within a memory limit, and gives the scratch memory that each took, or
// an answer from ir/scratch_answers.h.
using MeasureScratch = std::function<std::vector<int64_t>(const Plan& ops, int64_t memory_limit)>;

// What kernels take for themselves, beyond their operands: as measured if they have been, and otherwise as estimated.
class ScratchTable {
 public:
  int64_t most_bytes(const Plan& plan, const Stage& stage) const;
  // Measures the plan's ops that have not been. Says whether that has changed any figure.
  bool learn(const Plan& plan, const MeasureScratch& measure_scratch, int64_t memory_limit);

 private:
  struct Need {
    int64_t bytes = 0;
    bool is_guess = true;  // There has been no room to measure it.
  };

  std::map<std::string, Need> measured_;
};

}  // namespace meshwright
