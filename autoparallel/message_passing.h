#pragma once

#include "autoparallel/solver.h"

namespace meshwright {

// Approximately solves a problem that has at most one edge between any two nodes: TRW-S (Kolmogorov, 2006) proposes
// answers, and each is improved by solving induced trees exactly while the other nodes stay fixed.
std::vector<int> pass_messages(const ChoiceProblem& problem);

}  // namespace meshwright
