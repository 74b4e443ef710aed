#include "autoparallel/analysis/fusing.h"

#include "ops/formula.h"

namespace meshwright {

std::vector<Fusing> foresee_fusion(const Step& step) {
  const Graph& graph = step.graph;
  const DTypeOf dtype_of = [&](ValueId value) { return graph.values[value].dtype; };
  std::vector<Fusing> fusing(graph.ops.size());
  std::vector<int> touched_by(graph.values.size(), -1);  // The latest pointwise op, unless another has read it since.
  std::vector<int> makers(graph.values.size(), -1);
  for (int index = 0; index < std::ssize(graph.ops); ++index) {
    const Op& op = graph.ops[index];
    const bool fuses = formula_precision(op, dtype_of).has_value();
    for (size_t operand = 0; operand < op.inputs.size(); ++operand) {
      const ValueId value = op.inputs[operand];
      if (value == kNoValue) continue;
      const int earlier = touched_by[value];
      const bool at_hand = fuses && earlier >= 0 && index - earlier <= kFusionReach &&
                           graph.values[value].shape == graph.values[op.outputs[0]].shape;
      if (at_hand) fusing[index].inputs_at_hand |= 1 << operand;
      if (!at_hand && makers[value] >= 0) fusing[makers[value]].result_stays = false;
      touched_by[value] = fuses ? index : -1;
    }
    if (!fuses) continue;
    touched_by[op.outputs[0]] = makers[op.outputs[0]] = index;
    fusing[index].result_stays = true;
  }
  return fusing;
}

}  // namespace meshwright
