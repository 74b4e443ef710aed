#include "planner/graph/widening.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ops/graph_builder.h"
#include "ops/layouts.h"
#include "ops/rule.h"

namespace meshwright {
namespace {

bool is_narrow(const Graph& graph, ValueId value) {
  return value != kNoValue && is_16_bit_real(graph.values[value].dtype);
}

bool widens(const Graph& graph, const Op& op) {
  if (!ops::is<ops::Cast>(op) || !op.backward || !is_narrow(graph, op.inputs[0])) return false;
  return is_floating(graph.values[op.outputs[0]].dtype) && !is_narrow(graph, op.outputs[0]);
}

// Whether some split of the op leaves this result as terms of a sum.
bool sums_into(const Graph& graph, const Op& op, size_t result) {
  const std::optional<Rule> rule = find_rule(graph, op);
  if (!rule || rule->view || rule->reduction != Reduction::kSum) return false;
  for (int factor = 0; factor < std::ssize(rule->factors); ++factor) {
    auto has_it = [&](const DimFactors& dim) { return std::ranges::count(dim, factor) > 0; };
    const Factor& loop = rule->factors[factor];
    if (loop.splittable && loop.extent > 1 && std::ranges::none_of(rule->outputs[result], has_it)) return true;
  }
  return false;
}

// By value: whether it is a 16-bit one, all of whose uses lead to widening casts.
std::vector<bool> bound_for_casts(const Graph& graph) {
  std::vector<bool> bound(graph.values.size());
  for (ValueId value = 0; value < std::ssize(bound); ++value) bound[value] = is_narrow(graph, value);
  for (const GraphOutput& output : graph.outputs) bound[output.value] = false;
  for (auto op = graph.ops.rbegin(); op != graph.ops.rend(); ++op) {
    if (widens(graph, *op) || (has(*op, Trait::kPassesTerms) && bound[op->outputs[0]])) continue;
    for (const ValueId value : op->inputs) {
      if (value != kNoValue) bound[value] = false;
    }
  }
  return bound;
}

}  // namespace

void widen_gradients(Graph& graph) {
  if (std::ranges::none_of(graph.ops, [&](const Op& op) { return widens(graph, op); })) return;
  const std::vector<bool> bound = bound_for_casts(graph);
  std::vector<bool> widened(graph.values.size());
  std::vector<ValueId> renamed(graph.values.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  auto is_widened = [&](ValueId value) { return value != kNoValue && widened[value]; };
  GraphBuilder builder(graph);
  for (Op& op : std::exchange(graph.ops, {})) {
    builder.set_origin(op.origin, op.module, op.backward);
    const bool takes_wide = std::ranges::any_of(op.inputs, is_widened);
    for (ValueId& value : op.inputs) value = value == kNoValue ? value : renamed[value];
    if (takes_wide && ops::is<ops::Cast>(op)) {
      renamed[op.outputs[0]] = builder.cast(op.inputs[0], graph.values[op.outputs[0]].dtype);
      continue;
    }
    for (size_t result = 0; result < op.outputs.size(); ++result) {
      const ValueId value = op.outputs[result];
      if (value == kNoValue || !bound[value] || !(takes_wide || sums_into(graph, op, result))) continue;
      widened[value] = true;
      graph.values[value].dtype = DType::kFloat32;
    }
    // An op that sums keeps its 16-bit kernel, unless it adds to a tensor in place.
    if (takes_wide || (op.in_place() && std::ranges::any_of(op.outputs, is_widened))) {
      for (ValueId& value : op.inputs) value = is_narrow(graph, value) ? builder.cast(value, DType::kFloat32) : value;
    }
    builder.append(std::move(op));
  }
  for (GraphOutput& output : graph.outputs) output.value = renamed[output.value];
}

}  // namespace meshwright
