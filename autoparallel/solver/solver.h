#pragma once

#include <cstdint>
#include <vector>

namespace meshwright {

// Pick one choice at each node so that the sum of node and edge costs is least, and the live usages never add up to
// more than the limit. Every node has a choice, and a forbidden choice or pair costs +infinity.
struct ChoiceProblem {
  // Repeated edges add up, and `a` may equal `b`.
  struct Edge {
    int a = 0;
    int b = 0;
    std::vector<double> costs;  // Row-major: by the choice at a, then at b.
  };
  // Live in [from, until). A node may have none, or several.
  struct Usage {
    int node = 0;
    int64_t from = 0;
    int64_t until = 0;
    std::vector<int64_t> amounts;  // By choice. None is negative, and their sum over all usages cannot overflow.
  };

  std::vector<std::vector<double>> nodes;
  std::vector<Edge> edges;
  std::vector<Usage> usages;
  int64_t usage_limit = INT64_MAX;

  double cost_of(const std::vector<int>& choices) const;
  int64_t peak_of(const std::vector<int>& choices) const;
};

// The answer is exact if the problem has at most this many combinations of choices.
constexpr double kExhaustiveLimit = 1 << 24;

struct Solution {
  std::vector<int> choices;
  double cost = 0;         // Infinite if no way was found around the forbidden entries.
  double lower_bound = 0;  // Up to rounding, nothing that fits costs less. Infinite if nothing allowed can fit.
  bool fits = false;
};

// It counts work and not time, so equal problems get equal answers.
// If it finds nothing that is allowed and fits, returns allowed choices of low usage, with `fits` false.
// Message passing visits the nodes in order, and does best when neighbours in the graph are near in that order.
Solution solve(const ChoiceProblem& problem, double exhaustive_limit = kExhaustiveLimit);

}  // namespace meshwright
