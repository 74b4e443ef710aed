#include <algorithm>

#include "autoparallel/solver/solver.h"

namespace meshwright {

double ChoiceProblem::cost_of(const std::vector<int>& choices) const {
  double total = 0;
  for (size_t node = 0; node < nodes.size(); ++node) total += nodes[node][choices[node]];
  for (const Edge& edge : edges) total += edge.costs[choices[edge.a] * nodes[edge.b].size() + choices[edge.b]];
  return total;
}

int64_t ChoiceProblem::peak_of(const std::vector<int>& choices) const {
  std::vector<std::pair<int64_t, int64_t>> changes;  // A time and an amount, so that an end sorts before a start.
  const Usage* last = nullptr;
  for (const Usage& usage : usages) {
    if (usage.from >= usage.until) continue;
    if (last == nullptr || last->from != usage.from || last->until != usage.until) {
      changes.insert(changes.end(), {{usage.from, 0}, {usage.until, 0}});
    }
    last = &usage;
    changes.end()[-2].second += usage.amounts[choices[usage.node]];
    changes.back().second -= usage.amounts[choices[usage.node]];
  }
  std::ranges::sort(changes);
  int64_t live = 0;
  int64_t peak = 0;
  for (const auto& change : changes) peak = std::max(peak, live += change.second);
  return peak;
}

}  // namespace meshwright
