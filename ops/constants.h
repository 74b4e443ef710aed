#pragma once

#include <set>

#include "ir/plan.h"

namespace meshwright {

// A stage's instructions that depend on no tensor of the script's, such as those that make a causal mask. They give the
// same results in each run, for as long as the numbers that they are given stay the same.
struct Constants {
  // What a worker may keep for one plan.
  static constexpr int64_t kMostBytes = 1 << 20;

  Constants(const Plan& plan, const Stage& stage);

  std::vector<int> group_of;              // By instruction, or -1. A group's instructions feed one another.
  std::vector<std::vector<int>> scalars;  // By group: the scalar inputs that it reads.
  std::set<BufferId> needed;              // Those of their results that other instructions, or the script, depend on.
};

}  // namespace meshwright
