#pragma once

#include <span>

#include "autoparallel/solver/solver.h"

namespace meshwright::solver {

// The core of a reduced problem in flat arrays, for the searches to read. No cost in it is negative or infinite: a
// forbidden pair costs more than everything allowed, so that a search can count such pairs and work its way out.
struct Model {
  // An edge as one of its nodes sees it.
  struct Arc {
    int other = 0;
    int twin = 0;      // The same edge, seen from the other node.
    size_t table = 0;  // In `tables`, with this node's choice as the row.
  };
  // What a node uses beyond its least, over a range of moments.
  struct Load {
    int from = 0;
    int until = 0;
    size_t amounts = 0;  // In `amounts`, by choice.
  };

  explicit Model(ChoiceProblem core);

  int node_count() const { return static_cast<int>(first_choice.size()) - 1; }
  int moment_count() const { return static_cast<int>(room.size()); }
  int size(int node) const { return first_choice[node + 1] - first_choice[node]; }
  std::span<const Arc> arcs_of(int node) const {
    return {arcs.data() + first_arc[node], arcs.data() + first_arc[node + 1]};
  }
  std::span<const Load> loads_of(int node) const {
    return {loads.data() + first_load[node], loads.data() + first_load[node + 1]};
  }
  // The arc's costs by the other node's choice, given this node's.
  const double* row(const Arc& arc, int own) const { return &tables[arc.table + own * size(arc.other)]; }
  // The arc's costs by this node's choice, given the other's.
  const double* column(const Arc& arc, int theirs) const { return row(arcs[arc.twin], theirs); }

  double cost_of(const std::vector<int>& choices) const;
  // By moment. Positive where the limit is passed.
  std::vector<int64_t> excess_of(const std::vector<int>& choices) const;

  std::vector<int> first_choice, first_arc, first_load;  // By node, and one past the last.
  std::vector<double> costs;                             // By node, then by choice.
  std::vector<Arc> arcs;
  std::vector<double> tables;  // Repeated layers share theirs, which keeps them in the cache.
  std::vector<Load> loads;
  std::vector<int64_t> amounts;
  std::vector<int64_t> room;  // By moment.
  int largest_size = 0;
  double base_cost = 0;  // What the core costs beyond the model.
  double dearest = 0;    // No allowed choices cost more.
  double forbidden = 0;
};

}  // namespace meshwright::solver
