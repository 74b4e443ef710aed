#pragma once

#include <algorithm>
#include <vector>

namespace meshwright {

// Each set is named by its lowest member.
class DisjointSets {
 public:
  int add() { return parents_.emplace_back(static_cast<int>(parents_.size())); }
  int size() const { return static_cast<int>(parents_.size()); }

  int find(int member) {
    for (; parents_[member] != member; member = parents_[member]) parents_[member] = parents_[parents_[member]];
    return member;
  }
  void unite(int a, int b) {
    a = find(a);
    b = find(b);
    parents_[std::max(a, b)] = std::min(a, b);
  }

 private:
  std::vector<int> parents_;
};

}  // namespace meshwright
