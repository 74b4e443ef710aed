#include "autoparallel/factor_classes.h"

#include <algorithm>
#include <set>

namespace meshwright {

FactorClasses::FactorClasses(const Graph& graph, const Analysis& analysis) {
  auto id_of = [&](const Split& split) {
    const auto [entry, added] = ids_.try_emplace(split, classes_.size());
    if (added) classes_.push_back({entry->second});
    return entry->second = root(entry->second);
  };
  for (size_t op = 0; op < graph.ops.size(); ++op) {
    for (const Signature& signature : analysis.signatures[op]) {
      const std::vector<Split> splits = splits_of(graph.ops[op], signature);
      for (const Split& split : splits) {
        const int a = id_of(splits.front());
        const int b = id_of(split);
        classes_[std::max(a, b)].parent = std::min(a, b);
      }
    }
  }

  std::set<ValueId> weights;
  for (const GraphInput& input : graph.inputs) {
    if (input.weight) weights.insert(input.value);
  }
  for (const GraphOutput& output : graph.outputs) {
    if (output.weight) weights.insert(output.value);
  }
  for (const auto& [split, id] : ids_) {
    if (weights.contains(split.first)) classes_[root(id)].indexes_weight = true;
  }

  for (size_t op = 0; op < graph.ops.size(); ++op) {
    const int64_t flops = analysis.rules[op] ? analysis.rules[op]->flops : 0;
    if (flops == 0) continue;
    has_work_ = true;
    std::set<std::optional<int>> divided;
    for (const Signature& signature : analysis.signatures[op]) divided.insert(of(graph.ops[op], signature));
    for (const std::optional<int>& id : divided) {
      if (id) classes_[*id].flops += flops;
    }
  }
}

std::vector<FactorClasses::Split> FactorClasses::splits_of(const Op& op, const Signature& signature) {
  std::vector<Split> splits;
  if (signature.extent == 1) return splits;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (signature.inputs[i].is_split()) splits.emplace_back(op.inputs[i], signature.inputs[i]);
  }
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (signature.outputs[i].is_split()) splits.emplace_back(op.outputs[i], signature.outputs[i]);
  }
  return splits;
}

int FactorClasses::root(int id) const {
  while (classes_[id].parent != id) id = classes_[id].parent;
  return id;
}

std::optional<int> FactorClasses::of(const Op& op, const Signature& signature) const {
  const std::vector<Split> splits = splits_of(op, signature);
  if (splits.empty()) return std::nullopt;
  return root(ids_.at(splits.front()));
}

std::optional<int> FactorClasses::batch(int ranks) const {
  // The map is ordered by value, then from the outermost factor inwards, so the first of equals is the one to keep.
  std::optional<int> best;
  std::pair<int64_t, bool> best_merit = {0, true};
  for (const auto& entry : ids_) {
    const int id = root(entry.second);
    const std::pair merit = {classes_[id].flops, entry.first.second.extent >= ranks};
    if (classes_[id].indexes_weight || merit <= best_merit) continue;
    best = id;
    best_merit = merit;
  }
  return best;
}

}  // namespace meshwright
