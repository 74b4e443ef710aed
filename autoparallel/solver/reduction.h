#pragma once

#include "autoparallel/solver/link_graph.h"
#include "autoparallel/solver/solver.h"

namespace meshwright::solver {

// Shrinks a problem without changing its optimum. It drops the choices that nothing allowed or fitting can contain,
// and the edges that do not couple their nodes. It merges a node into a neighbour that determines its choice, and
// eliminates nodes that have at most two neighbours and no bearing on the limit.
class Reduction {
 public:
  enum class Limit { kObey, kIgnore };

  // The problem's edges must outlive the reduction.
  Reduction(const ChoiceProblem& problem, Limit limit);

  // Whether it has shown that nothing allowed fits. If so, the functions below have no meaning.
  bool hopeless() const { return hopeless_; }

  // What is left, with at most one edge between two nodes. Every choice in it has an allowed partner on every edge.
  ChoiceProblem core() const;
  // What the problem costs beyond its core.
  double settled_cost() const { return settled_cost_; }
  std::vector<int> expand(const std::vector<int>& core_choices) const;

 private:
  struct Node {
    size_t first_cost = 0;
    int allowed = 0;          // How many of its costs are finite.
    std::vector<int> usages;  // Those that bear on the limit.
    bool gone = false;
  };
  // The node takes its cheapest choice, given the choices across these links.
  struct Removal {
    int node;
    int links[2];
  };

  double* costs(int node) { return &costs_[nodes_[node].first_cost]; }
  const double* costs(int node) const { return &costs_[nodes_[node].first_cost]; }
  void list_allowed(int node, std::vector<int>& choices) const;

  void queue_link(int link);
  void drop_link(int link);
  void recount(int node);
  void examine_links();
  void examine(int link);
  bool separate(int link);
  void merge(int node, int link);
  void apply_limit();
  void eliminate(int node);

  LinkGraph graph_;
  std::vector<Node> nodes_;
  std::vector<double> costs_;
  std::vector<ChoiceProblem::Usage> usages_;
  int64_t limit_;
  std::vector<Removal> removals_;
  double settled_cost_ = 0;
  bool hopeless_ = false;

  std::vector<int> pending_links_;
  std::vector<bool> link_is_pending_;
  std::vector<int> pending_nodes_;
  std::vector<int> links_, rows_, columns_, partners_;  // Scratch space.
  std::vector<double> table_;
};

}  // namespace meshwright::solver
