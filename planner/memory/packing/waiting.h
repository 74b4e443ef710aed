#pragma once

#include "planner/memory/packing/problem.h"

namespace meshwright::packing {

// The blocks that have no place yet, as a k-d tree over their beginnings and ends.
class Waiting {
 public:
  explicit Waiting(const Problem& problem);

  // Makes all blocks wait, in this order.
  void fill(std::span<const int> order);
  // Removes and returns the first block that lies within these sections, or returns -1.
  int take(int begin, int end);
  int64_t visits() const { return visits_; }

 private:
  // The extremes of the waiting blocks under a node.
  struct Node {
    int first = INT32_MAX;  // A place in the order.
    int latest_begin = -1;
    int earliest_end = INT32_MAX;
  };

  void split(std::span<int> ids, int node, int capacity, bool by_begin);
  void gather(int node);

  const std::vector<Block>& blocks_;
  int leaves_;
  std::vector<Node> nodes_;  // The children of node i are 2i and 2i + 1.
  std::vector<int> leaf_of_;
  std::span<const int> order_;
  int64_t visits_ = 0;
};

}  // namespace meshwright::packing
