#include "planner/graph/repeats.h"

#include <algorithm>
#include <map>
#include <numeric>
#include "ops/definition.h"

namespace meshwright {
namespace {

// A script that repeats work much later, or in its backward pass, does so to save memory.
constexpr int kMostCostlyOpsBetween = 4;

bool is_costly(const Op& op) { return has(op, Trait::kWorthMerging); }

// Numbers that are given with each run, random keys among them, have a slot each and so never compare equal.
bool does_the_same(const Graph& graph, const Op& one, const Op& other) {
  auto same_type = [&](ValueId a, ValueId b) {
    return a == kNoValue || b == kNoValue ? a == b : graph.values[a] == graph.values[b];
  };
  return one.args == other.args && one.seed_slot == other.seed_slot &&
         std::ranges::equal(one.outputs, other.outputs, same_type);
}

}  // namespace

void merge_repeats(Graph& graph) {
  struct Earlier {
    const Op* op;
    int costly_ops_before;
  };
  std::vector<ValueId> stand_ins(graph.values.size());
  std::iota(stand_ins.begin(), stand_ins.end(), 0);
  std::vector<ValueId> first_equals = stand_ins;
  std::map<std::tuple<int, std::string_view, std::vector<ValueId>>, std::vector<Earlier>> by_module_name_and_inputs;
  int costly_ops = 0;
  for (Op& op : graph.ops) {
    std::vector<ValueId> inputs;
    for (ValueId& input : op.inputs) {
      if (input != kNoValue) input = stand_ins[input];
      inputs.push_back(input == kNoValue ? kNoValue : first_equals[input]);
    }
    if (op.backward || !is_built_in(op.name) || inputs.empty()) continue;
    std::vector<Earlier>& alike = by_module_name_and_inputs[{op.module, op.name.text(), std::move(inputs)}];
    std::erase_if(alike, [&](const Earlier& each) {
      return is_costly(op) && costly_ops - each.costly_ops_before - 1 > kMostCostlyOpsBetween;
    });
    const auto same =
        std::ranges::find_if(alike, [&](const Earlier& each) { return does_the_same(graph, *each.op, op); });
    if (same == alike.end()) {
      alike.push_back({&op, costly_ops});
      costly_ops += is_costly(op) ? 1 : 0;
      continue;
    }
    for (size_t index = 0; index < op.outputs.size(); ++index) {
      if (op.outputs[index] == kNoValue) continue;
      first_equals[op.outputs[index]] = same->op->outputs[index];
      if (is_costly(op)) stand_ins[op.outputs[index]] = same->op->outputs[index];
    }
  }
}

}  // namespace meshwright
