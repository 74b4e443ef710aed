#include "planner/memory/packing/waiting.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

namespace meshwright::packing {

Waiting::Waiting(const Problem& problem)
    : blocks_(problem.blocks), leaves_(std::bit_ceil(blocks_.size())), nodes_(2 * leaves_), leaf_of_(blocks_.size()) {
  std::vector<int> ids(blocks_.size());
  std::iota(ids.begin(), ids.end(), 0);
  split(ids, 1, leaves_, true);
}

void Waiting::split(std::span<int> ids, int node, int capacity, bool by_begin) {
  if (ids.empty()) return;
  if (capacity == 1) {
    leaf_of_[ids[0]] = node;
    return;
  }
  const size_t half = std::min<size_t>(ids.size(), capacity / 2);
  auto key = [&](int id) { return std::pair(by_begin ? blocks_[id].begin : blocks_[id].end, id); };
  std::ranges::nth_element(ids, ids.begin() + half, {}, key);
  split(ids.first(half), 2 * node, capacity / 2, !by_begin);
  split(ids.subspan(half), 2 * node + 1, capacity / 2, !by_begin);
}

void Waiting::gather(int node) {
  const Node& left = nodes_[2 * node];
  const Node& right = nodes_[2 * node + 1];
  nodes_[node] = {std::min(left.first, right.first), std::max(left.latest_begin, right.latest_begin),
                  std::min(left.earliest_end, right.earliest_end)};
}

void Waiting::fill(std::span<const int> order) {
  order_ = order;
  for (int place = 0; place < std::ssize(order); ++place) {
    const Block& block = blocks_[order[place]];
    nodes_[leaf_of_[order[place]]] = {place, block.begin, block.end};
  }
  for (int node = leaves_ - 1; node > 0; --node) gather(node);
}

int Waiting::take(int begin, int end) {
  int first = INT32_MAX;
  std::array<int, 64> stack;
  stack[0] = 1;
  for (int depth = 1; depth > 0; ++visits_) {
    const int at = stack[--depth];
    const Node& node = nodes_[at];
    if (node.first >= first || node.latest_begin < begin || node.earliest_end > end) continue;
    const Block& block = blocks_[order_[node.first]];
    if (block.begin >= begin && block.end <= end) {
      first = node.first;
      continue;
    }
    const int sooner = 2 * at + (nodes_[2 * at].first != node.first);
    stack[depth++] = sooner ^ 1;
    stack[depth++] = sooner;
  }
  if (first == INT32_MAX) return -1;
  const int id = order_[first];
  nodes_[leaf_of_[id]] = {};
  for (int node = leaf_of_[id] / 2; node > 0; node /= 2, ++visits_) gather(node);
  return id;
}

}  // namespace meshwright::packing
