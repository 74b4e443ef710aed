#pragma once

#include <vector>

namespace meshwright {

// Pick one choice at each node so that the sum of node and edge costs is least.
struct ChoiceProblem {
  struct Edge {
    int a = 0;
    int b = 0;
    std::vector<double> costs;  // Row-major: by the choice at a, then at b.
  };

  std::vector<std::vector<double>> nodes;
  std::vector<Edge> edges;

  double cost_of(const std::vector<int>& choices) const;
};

// Eliminates exactly every node with one choice or at most two neighbours, which alone solves trees and
// series-parallel graphs. What is left goes to sequential tree-reweighted message passing and a local search over
// induced trees. The effort is a fixed count of sweeps, so equal problems get equal answers.
std::vector<int> solve(const ChoiceProblem& problem);

}  // namespace meshwright
