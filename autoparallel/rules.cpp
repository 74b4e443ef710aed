#include <algorithm>

#include "autoparallel/rules/registry.h"

namespace meshwright {
namespace {

const rules::Registry& registry() {
  static const rules::Registry all = [] {
    rules::Registry made;
    for (const auto add : {rules::add_indexing, rules::add_layers, rules::add_layouts, rules::add_matrices,
                           rules::add_pointwise, rules::add_reductions, rules::add_spatial}) {
      add(made);
    }
    return made;
  }();
  return all;
}

}  // namespace

std::string rule_name(const Op& op) {
  const std::string family(op.family());
  const std::string exact = family + op.name.substr(std::min(op.name.find('.'), op.name.size()));
  return registry().contains(exact) ? exact : family + ".*";
}

std::vector<std::string> rule_names() {
  std::vector<std::string> names;
  for (const auto& entry : registry()) names.push_back(entry.first);
  return names;
}

std::optional<Rule> find_rule(const Graph& graph, const Op& op) {
  RuleBuilder builder(graph, op);
  auto empty = [&](ValueId value) { return value != kNoValue && graph.values[value].elements() == 0; };
  if (op.outputs.empty() || std::ranges::any_of(op.inputs, empty) || std::ranges::any_of(op.outputs, empty)) {
    return builder.rule();  // There is nothing to divide.
  }
  const auto entry = registry().find(rule_name(op));
  if (entry == registry().end()) return std::nullopt;
  entry->second(builder);
  if (builder.declined()) return std::nullopt;
  return builder.rule();
}

}  // namespace meshwright
