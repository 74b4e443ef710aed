#include "planner/graph/decompose.h"

#include <algorithm>
#include <utility>

#include "ops/decomposer.h"

namespace meshwright {

void decompose(Graph& graph) {
  Decomposer decomposer(graph);
  std::map<ValueId, ValueId> renamed;
  auto rename = [&](ValueId& value) {
    if (const auto found = renamed.find(value); found != renamed.end()) value = found->second;
  };
  for (Op& op : std::exchange(graph.ops, {})) {
    decomposer.set_origin(op.origin, op.module, op.backward);
    std::ranges::for_each(op.inputs, rename);
    if (const Replacement replacement = decomposer.replace(op)) {
      for (size_t i = 0; i < op.outputs.size(); ++i) renamed[op.outputs[i]] = (*replacement)[i];
    } else {
      decomposer.append(std::move(op));
    }
  }
  for (GraphOutput& output : graph.outputs) rename(output.value);
}

}  // namespace meshwright
