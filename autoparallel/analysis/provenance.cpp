#include "autoparallel/analysis/provenance.h"

#include <utility>
#include "ops/layouts.h"
#include "ops/micro_batches.h"

namespace meshwright {
namespace {

// A weight that the step also initialises is known only by its port, so its earlier versions are traced from there.
void mark_weights(const Step& step, std::vector<Provenance>& values) {
  const Graph& graph = step.graph;
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Step::Place& place = step.places[index];
    if (place.slot < 0 || !step.slots[place.slot].weight) continue;
    values[graph.ops[index].outputs[0]].weight = true;
    if (place.is_input || step.slots[place.slot].first_port != static_cast<int>(index)) continue;
    for (ValueId version = graph.ops[index].inputs[0]; !std::exchange(values[version].weight, true);) {
      const Op& maker = graph.ops[values[version].maker];
      if (overwrites_first_input(maker) && !maker.inputs.empty()) version = maker.inputs[0];
    }
  }
}

}  // namespace

std::vector<Provenance> trace_provenance(const Step& step, const RefinedRules& refined) {
  const Graph& graph = step.graph;
  std::vector<Provenance> values(graph.values.size());
  for (int index = 0; index < std::ssize(graph.ops); ++index) {
    for (const ValueId value : graph.ops[index].outputs) {
      if (value != kNoValue) values[value] = {index, value};
    }
  }
  mark_weights(step, values);

  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Op& op = graph.ops[index];
    const bool passes_on = (refined.rules[index] && refined.rules[index]->view) || ops::is<ops::Cast>(op) ||
                           ops::is<ops::EnterMicroBatch>(op);
    const bool repeats = ops::is<ops::Expand>(op);  // A weight that is repeated for each row has become an activation.
    bool from_weight = false;
    bool from_gradient = op.backward && !passes_on;
    for (const ValueId value : op.inputs) {
      if (value == kNoValue) continue;
      from_weight = from_weight || values[value].from_weight;
      from_gradient = from_gradient || values[value].from_gradient;
    }
    for (const ValueId value : op.outputs) {
      if (value == kNoValue) continue;
      Provenance& own = values[value];
      const bool weight_port = own.weight && step.places[index].slot >= 0;
      if (passes_on && !repeats && (!own.weight || values[op.inputs[0]].weight)) {
        own.root = values[op.inputs[0]].root;
        own.weight = values[op.inputs[0]].weight;
      }
      own.from_weight = from_weight || own.weight;
      own.from_gradient = from_gradient && !weight_port;
    }
  }
  return values;
}

}  // namespace meshwright
