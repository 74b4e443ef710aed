#include "planner/graph/widest_stretch.h"

#include <algorithm>

#include "base/disjoint_sets.h"

namespace meshwright {
namespace {

ValueId largest_activation(const StepAnalysis& analysis) {
  const Graph& graph = analysis.graph();
  ValueId largest = kNoValue;
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Op& op = graph.ops[index];
    if (op.backward || analysis.flops(index) == 0 || !analysis.classes.has_batch(index) || op.outputs[0] == kNoValue)
      continue;
    if (largest == kNoValue || graph.values[op.outputs[0]].elements() >= graph.values[largest].elements())
      largest = op.outputs[0];
  }
  return largest;
}

// By op: whether it touches `seed`, or a value at least as large that such ops connect with it.
std::vector<bool> ops_around(const StepAnalysis& analysis, ValueId seed) {
  const Graph& graph = analysis.graph();
  DisjointSets connected;
  for (size_t op = 0; op < graph.ops.size(); ++op) connected.add();
  for (int index = 0; index < std::ssize(graph.ops); ++index) {
    if (!analysis.classes.has_batch(index)) continue;
    for (const ValueId value : graph.ops[index].inputs) {
      if (value == kNoValue || graph.values[value].elements() < graph.values[seed].elements()) continue;
      if (const int maker = analysis.provenance[value].maker; analysis.classes.has_batch(maker))
        connected.unite(index, maker);
    }
  }
  std::vector<bool> around;
  for (int index = 0; index < std::ssize(graph.ops); ++index)
    around.push_back(connected.find(index) == connected.find(analysis.provenance[seed].maker));
  return around;
}

}  // namespace

std::optional<WidestStretch> find_widest_stretch(const StepAnalysis& analysis) {
  const Graph& graph = analysis.graph();
  const ValueId largest = largest_activation(analysis);
  if (largest == kNoValue) return std::nullopt;
  const std::vector<bool> around = ops_around(analysis, largest);
  auto each_maker = [&](size_t index, auto visit) {
    for (const ValueId value : graph.ops[index].inputs) {
      if (value != kNoValue) visit(analysis.provenance[value].maker);
    }
  };
  std::vector<bool> after = around;
  for (size_t index = 0; index < graph.ops.size(); ++index)
    each_maker(index, [&](int maker) { after[index] = after[index] || after[maker]; });
  WidestStretch stretch{around, graph.values[largest].bytes()};
  for (size_t index = graph.ops.size(); index-- > 0;) {
    if (!stretch.ops[index]) continue;
    if (analysis.step.places[index].slot >= 0 || (!around[index] && analysis.flops(index) > 0)) return std::nullopt;
    each_maker(index, [&](int maker) { stretch.ops[maker] = after[maker]; });
  }
  return stretch;
}

}  // namespace meshwright
