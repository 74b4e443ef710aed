#include "planner/graph/order.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/disjoint_sets.h"
#include "ops/rule.h"

namespace meshwright {
namespace {

// The ops that nothing follows. Those that work on the same weight stand together, so that what they share is used up
// before the next weight's micro-batch.
std::vector<int> group_ends(const Graph& graph, const std::vector<Op>& ops, const std::vector<bool>& is_last) {
  DisjointSets groups;
  std::vector<int> touched_by(graph.values.size(), -1);
  std::vector<int> ends;
  for (const Op& op : ops) {
    const int index = groups.add();
    if (is_last[index]) ends.push_back(index);
    if (op.outputs.empty() || op.outputs[0] == kNoValue || graph.values[op.outputs[0]].elements() <= 1) continue;
    touched_by[op.outputs[0]] = index;
    for (const ValueId value : op.inputs) {
      if (value == kNoValue || graph.values[value].shape != graph.values[op.outputs[0]].shape) continue;
      if (const int other = std::exchange(touched_by[value], index); other >= 0) groups.unite(index, other);
    }
  }
  std::map<int, int> first_ends;
  for (const int end : ends) first_ends.try_emplace(groups.find(end), end);
  std::ranges::stable_sort(ends, {}, [&](int end) { return first_ends.at(groups.find(end)); });
  return ends;
}

}  // namespace

Graph order_epilogue(Graph graph) {
  auto is_heavy = [&](const Op& op) {
    const std::optional<Rule> rule = find_rule(graph, op);
    return rule && rule->flops > 0;
  };
  const auto first = std::find_if(graph.ops.rbegin(), graph.ops.rend(), is_heavy).base();
  std::vector<Op> epilogue(std::make_move_iterator(first), std::make_move_iterator(graph.ops.end()));
  graph.ops.erase(first, graph.ops.end());

  // An op must follow those that make its inputs, and one that overwrites an input should follow its other readers.
  std::vector<std::vector<int>> users(graph.values.size());
  std::vector<int> maker(graph.values.size(), -1);
  std::vector<std::vector<int>> before(epilogue.size());
  std::vector<bool> is_last(epilogue.size(), true);
  for (int index = 0; index < std::ssize(epilogue); ++index) {
    const Op& op = epilogue[index];
    for (const ValueId value : op.inputs) {
      if (value == kNoValue) continue;
      if (maker[value] >= 0) before[index].push_back(maker[value]);
      if (op.in_place() && value == op.inputs[0]) {
        std::ranges::remove_copy(users[value], std::back_inserter(before[index]), index);
      }
      users[value].push_back(index);
    }
    for (const ValueId value : op.outputs) {
      if (value != kNoValue) maker[value] = index;
    }
    for (const int earlier : before[index]) is_last[earlier] = false;
  }

  std::vector<bool> placed(epilogue.size());
  std::vector<size_t> visited(epilogue.size());
  for (const int last : group_ends(graph, epilogue, is_last)) {
    for (std::vector<int> path = {last}; !path.empty();) {
      const int index = path.back();
      if (visited[index] < before[index].size()) {
        path.push_back(before[index][visited[index]++]);
        continue;
      }
      if (!placed[index]) graph.ops.push_back(std::move(epilogue[index]));
      placed[index] = true;
      path.pop_back();
    }
  }
  return graph;
}

}  // namespace meshwright
