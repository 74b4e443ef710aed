#include "planner/order.h"

#include <algorithm>

#include "autoparallel/rule.h"

namespace meshwright {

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
  for (int last = 0; last < std::ssize(epilogue); ++last) {
    for (std::vector<int> path(is_last[last] ? 1 : 0, last); !path.empty();) {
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
