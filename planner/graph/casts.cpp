#include "planner/graph/casts.h"

#include <algorithm>
#include "ops/layouts.h"

namespace meshwright {

void reshape_in_16_bits(Graph& graph) {
  std::vector<int> readers(graph.values.size());
  for (const GraphOutput& output : graph.outputs) ++readers[output.value];
  for (const Op& op : graph.ops) {
    for (const ValueId value : op.inputs) {
      if (value != kNoValue) ++readers[value];
    }
  }
  auto narrows = [&](ValueId from, ValueId to) {
    return graph.values[from].dtype == DType::kFloat32 && is_16_bit_real(graph.values[to].dtype);
  };
  std::vector<Op*> makers(graph.values.size());
  for (Op& op : graph.ops) {
    const bool is_cast = ops::is<ops::Cast>(op);
    if (!is_cast && !ops::is<ops::Reshape>(op)) continue;
    makers[op.outputs[0]] = &op;
    const ValueId middle = op.inputs[0];
    Op* first = makers[middle];
    if (first == nullptr || first->name == op.name || readers[middle] > 1) continue;
    const ValueId source = first->inputs[0];
    const ValueId result = op.outputs[0];
    // widen_gradients looks after the backward pass's widening casts.
    if (is_cast ? !narrows(source, result) : first->backward || !narrows(result, source)) continue;
    graph.values[middle] = is_cast ? TensorType{graph.values[result].dtype, graph.values[source].shape}
                                   : TensorType{graph.values[source].dtype, graph.values[result].shape};
    std::swap(first->name, op.name);
  }
}

}  // namespace meshwright
