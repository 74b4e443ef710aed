#include "autoparallel/solver.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

#include "autoparallel/message_passing.h"

namespace meshwright {
namespace {

using Table = std::vector<double>;

// A problem from which nodes can be removed without changing its optimum.
class Eliminator {
 public:
  explicit Eliminator(const ChoiceProblem& problem)
      : costs_(problem.nodes), tables_(costs_.size()), gone_(costs_.size()) {
    for (const auto& edge : problem.edges) add_edge(edge.a, edge.b, edge.costs);
  }

  void eliminate_all() {
    std::vector<int> pending(costs_.size());
    std::iota(pending.rbegin(), pending.rend(), 0);
    while (!pending.empty()) {
      const int node = pending.back();
      pending.pop_back();
      if (gone_[node] || (tables_[node].size() > 2 && costs_[node].size() > 1)) continue;
      eliminate(node);
      for (const auto& entry : tables_[node]) pending.push_back(entry.first);
    }
  }

  // Solves what is left with `solve_core`, then gives the eliminated nodes their best choices in reverse order.
  template <class SolveCore>
  std::vector<int> finish(SolveCore solve_core) const {
    ChoiceProblem core;
    std::vector<int> position(costs_.size(), -1);
    for (int node = 0; node < std::ssize(costs_); ++node) {
      if (gone_[node]) continue;
      position[node] = static_cast<int>(core.nodes.size());
      core.nodes.push_back(costs_[node]);
      for (const auto& [other, table] : tables_[node]) {
        if (other < node) core.edges.push_back({position[node], position[other], table});
      }
    }
    const std::vector<int> solved = solve_core(core);
    std::vector<int> choices(costs_.size());
    for (size_t node = 0; node < costs_.size(); ++node) choices[node] = gone_[node] ? 0 : solved[position[node]];
    for (auto node = order_.rbegin(); node != order_.rend(); ++node) {
      Table total = costs_[*node];
      for (const auto& [other, table] : tables_[*node]) {
        for (size_t i = 0; i < total.size(); ++i) total[i] += table[i * costs_[other].size() + choices[other]];
      }
      choices[*node] = static_cast<int>(std::ranges::min_element(total) - total.begin());
    }
    return choices;
  }

 private:
  void add_edge(int a, int b, const Table& costs) {
    const size_t rows = costs_[a].size();
    const size_t columns = costs_[b].size();
    if (a == b) {
      for (size_t i = 0; i < rows; ++i) costs_[a][i] += costs[i * columns + i];
      return;
    }
    Table& forward = tables_[a].try_emplace(b, costs.size()).first->second;
    Table& backward = tables_[b].try_emplace(a, costs.size()).first->second;
    for (size_t i = 0; i < rows; ++i) {
      for (size_t j = 0; j < columns; ++j) backward[j * rows + i] = forward[i * columns + j] += costs[i * columns + j];
    }
  }

  void eliminate(int node) {
    gone_[node] = true;
    order_.push_back(node);
    const Table& own = costs_[node];
    for (const auto& entry : tables_[node]) tables_[entry.first].erase(node);

    if (tables_[node].size() == 2 && own.size() > 1) {
      const auto& [a, to_a] = *tables_[node].begin();
      const auto& [b, to_b] = *tables_[node].rbegin();
      const size_t rows = costs_[a].size();
      const size_t columns = costs_[b].size();
      Table through(rows * columns, std::numeric_limits<double>::infinity());
      for (size_t k = 0; k < own.size(); ++k) {
        for (size_t i = 0; i < rows; ++i) {
          for (size_t j = 0; j < columns; ++j) {
            double& best = through[i * columns + j];
            best = std::min(best, own[k] + to_a[k * rows + i] + to_b[k * columns + j]);
          }
        }
      }
      add_edge(a, b, through);
      return;
    }
    for (const auto& [other, table] : tables_[node]) {
      Table& theirs = costs_[other];
      for (size_t j = 0; j < theirs.size(); ++j) {
        double best = std::numeric_limits<double>::infinity();
        for (size_t k = 0; k < own.size(); ++k) best = std::min(best, own[k] + table[k * theirs.size() + j]);
        theirs[j] += best;
      }
    }
  }

  std::vector<Table> costs_;
  std::vector<std::map<int, Table>> tables_;  // By node and neighbour, with the node's own choice as the row.
  std::vector<bool> gone_;
  std::vector<int> order_;
};

}  // namespace

double ChoiceProblem::cost_of(const std::vector<int>& choices) const {
  double total = 0;
  for (size_t node = 0; node < nodes.size(); ++node) total += nodes[node][choices[node]];
  for (const Edge& edge : edges) total += edge.costs[choices[edge.a] * nodes[edge.b].size() + choices[edge.b]];
  return total;
}

std::vector<int> solve(const ChoiceProblem& problem) {
  Eliminator eliminator(problem);
  eliminator.eliminate_all();
  return eliminator.finish(pass_messages);
}

}  // namespace meshwright
