#include "autoparallel/message_passing.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>

namespace meshwright {
namespace {

using Table = std::vector<double>;

constexpr int kRounds = 8;
constexpr int kSweepsPerRound = 12;
constexpr int kTreePassesPerRound = 3;

int least(const Table& costs) { return static_cast<int>(std::ranges::min_element(costs) - costs.begin()); }

class Search {
 public:
  explicit Search(const ChoiceProblem& problem) : problem_(problem), arcs_(problem.nodes.size()) {
    for (const auto& edge : problem.edges) {
      const size_t columns = size(edge.b);
      arcs_[edge.a].push_back({edge.b, arcs_[edge.b].size(), edge.costs.data(), columns, 1, Table(size(edge.a))});
      arcs_[edge.b].push_back({edge.a, arcs_[edge.a].size() - 1, edge.costs.data(), 1, columns, Table(columns)});
    }
  }

  void sweep(bool forward) {
    const int count = static_cast<int>(arcs_.size());
    for (int step = 0; step < count; ++step) {
      const int node = forward ? step : count - 1 - step;
      Table belief = problem_.nodes[node];
      size_t later = 0;
      for (const Arc& arc : arcs_[node]) {
        for (size_t i = 0; i < belief.size(); ++i) belief[i] += arc.incoming[i];
        if (arc.other > node) ++later;
      }
      const double weight = 1.0 / static_cast<double>(std::max({later, arcs_[node].size() - later, size_t{1}}));
      Table offer(belief.size());
      for (const Arc& arc : arcs_[node]) {
        if ((arc.other > node) != forward) continue;
        for (size_t i = 0; i < belief.size(); ++i) offer[i] = weight * belief[i] - arc.incoming[i];
        Table& message = arcs_[arc.other][arc.twin].incoming;
        minimise_over(arc, offer, message);
        const double floor = *std::ranges::min_element(message);
        for (double& entry : message) entry -= floor;
      }
    }
  }

  // Each node in turn, given the choices before it and the messages from after it.
  std::vector<int> decode() const {
    std::vector<int> choices(arcs_.size());
    for (int node = 0; node < std::ssize(arcs_); ++node) {
      Table total = problem_.nodes[node];
      for (const Arc& arc : arcs_[node]) {
        for (size_t i = 0; i < total.size(); ++i) {
          total[i] += arc.other < node ? arc.cost(i, choices[arc.other]) : arc.incoming[i];
        }
      }
      choices[node] = least(total);
    }
    return choices;
  }

  // Covers the nodes with induced trees, grown from random roots, and solves each.
  void improve(std::vector<int>& choices) {
    std::vector<int> roots(arcs_.size());
    std::iota(roots.begin(), roots.end(), 0);
    for (size_t i = roots.size(); i > 1; --i) std::swap(roots[i - 1], roots[random_() % i]);
    std::vector<int> tree_of(arcs_.size(), -1);
    std::vector<Table> totals(arcs_.size());
    for (const int root : roots) {
      if (tree_of[root] < 0) solve_tree(grow_tree(root, tree_of), tree_of, totals, choices);
    }
  }

 private:
  struct Arc {
    int other;
    size_t twin;  // The same edge among the other node's arcs.
    const double* costs;
    size_t own_stride;
    size_t other_stride;
    Table incoming;

    double cost(size_t own, size_t theirs) const { return costs[own * own_stride + theirs * other_stride]; }
  };
  struct Member {
    int node;
    const Arc* to_parent;
  };

  size_t size(int node) const { return problem_.nodes[node].size(); }

  static void minimise_over(const Arc& arc, const Table& own, Table& theirs) {
    std::ranges::fill(theirs, std::numeric_limits<double>::infinity());
    for (size_t i = 0; i < own.size(); ++i) {
      for (size_t j = 0; j < theirs.size(); ++j) theirs[j] = std::min(theirs[j], own[i] + arc.cost(i, j));
    }
  }

  std::vector<Member> grow_tree(int root, std::vector<int>& tree_of) const {
    std::vector<Member> tree = {{root, nullptr}};
    tree_of[root] = root;
    auto inside = [&](const Arc& arc) { return tree_of[arc.other] == root; };
    for (size_t next = 0; next < tree.size(); ++next) {
      for (const Arc& arc : arcs_[tree[next].node]) {
        if (tree_of[arc.other] >= 0 || std::ranges::count_if(arcs_[arc.other], inside) > 1) continue;
        tree_of[arc.other] = root;
        tree.push_back({arc.other, &arcs_[arc.other][arc.twin]});
      }
    }
    return tree;
  }

  void solve_tree(const std::vector<Member>& tree, const std::vector<int>& tree_of, std::vector<Table>& totals,
                  std::vector<int>& choices) const {
    for (const Member& member : tree) {
      Table& total = totals[member.node] = problem_.nodes[member.node];
      for (const Arc& arc : arcs_[member.node]) {
        if (tree_of[arc.other] == tree_of[member.node]) continue;
        for (size_t i = 0; i < total.size(); ++i) total[i] += arc.cost(i, choices[arc.other]);
      }
    }
    for (auto member = tree.rbegin(); member->to_parent != nullptr; ++member) {
      Table& parent = totals[member->to_parent->other];
      Table message(parent.size());
      minimise_over(*member->to_parent, totals[member->node], message);
      for (size_t j = 0; j < parent.size(); ++j) parent[j] += message[j];
    }
    for (const Member& member : tree) {
      Table& total = totals[member.node];
      if (const Arc* arc = member.to_parent) {
        for (size_t i = 0; i < total.size(); ++i) total[i] += arc->cost(i, choices[arc->other]);
      }
      choices[member.node] = least(total);
    }
  }

  const ChoiceProblem& problem_;
  std::vector<std::vector<Arc>> arcs_;
  std::mt19937 random_{1};
};

}  // namespace

std::vector<int> pass_messages(const ChoiceProblem& problem) {
  Search search(problem);
  std::vector<int> best;
  double best_cost = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    for (int sweep = 0; sweep < kSweepsPerRound; ++sweep) {
      search.sweep(true);
      search.sweep(false);
    }
    std::vector<int> choices = search.decode();
    for (int pass = 0; pass < kTreePassesPerRound; ++pass) search.improve(choices);
    if (const double cost = problem.cost_of(choices); cost < best_cost) {
      best_cost = cost;
      best = std::move(choices);
    }
  }
  return best;
}

}  // namespace meshwright
