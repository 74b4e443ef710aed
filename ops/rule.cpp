#include "ops/rule.h"

#include <algorithm>

#include "ops/registry.h"

namespace meshwright {
namespace {

const OpDefinition::ByOverload<ops::ShardingRule>::value_type* rule_entry(const Op& op) {
  const auto& rules = definition_of(op).rules;
  auto found = rules.find(op.name.overload());
  if (found == rules.end()) found = rules.find("*");
  return found == rules.end() ? nullptr : &*found;
}

std::string with_overload(std::string_view family, std::string_view overload) {
  return concat(family, overload.empty() ? "" : ".", overload);
}

}  // namespace

std::string rule_name(const Op& op) {
  const auto* entry = rule_entry(op);
  return with_overload(op.name.family(), entry == nullptr ? "*" : entry->first);
}

std::vector<std::string> rule_names() {
  std::vector<std::string> names;
  for (const auto& [family, definition] : ops::registry().families) {
    for (const auto& entry : definition.rules) names.push_back(with_overload(family, entry.first));
  }
  return names;
}

std::optional<Rule> find_rule(const Graph& graph, const Op& op) {
  RuleBuilder builder(graph, op);
  auto empty = [&](ValueId value) { return value != kNoValue && graph.values[value].elements() == 0; };
  if (op.outputs.empty() || std::ranges::any_of(op.inputs, empty) || std::ranges::any_of(op.outputs, empty)) {
    return builder.rule();  // There is nothing to divide.
  }
  const auto* entry = rule_entry(op);
  if (entry == nullptr) return std::nullopt;
  entry->second(builder);
  if (builder.declined()) return std::nullopt;
  return builder.rule();
}

}  // namespace meshwright
