#pragma once

#include "autoparallel/solver/solver.h"

namespace meshwright::solver {

// The same nodes and edges without a limit, and with usage priced so high that the costs only break ties.
ChoiceProblem frugal_version(const ChoiceProblem& problem);

// Each node's choice of least total usage, whether or not it is allowed.
std::vector<int> least_usage_by_node(const ChoiceProblem& problem);

}  // namespace meshwright::solver
