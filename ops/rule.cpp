#include "ops/rule.h"

#include <algorithm>

#include "ir/elements.h"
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

// Strikes out whatever would leave a result partial whose terms the workers could not add.
Rule without_unaddable_terms(Rule rule, const Graph& graph, const Op& op) {
  for (size_t index = 0; index < op.outputs.size(); ++index) {
    if (op.outputs[index] == kNoValue || !lacks_format(graph.values[op.outputs[index]].dtype)) continue;
    rule.linear.clear();
    for (int factor = 0; factor < std::ssize(rule.factors); ++factor) {
      auto has_it = [&](const DimFactors& dim) { return std::ranges::count(dim, factor) > 0; };
      if (std::ranges::none_of(rule.outputs[index], has_it)) rule.factors[factor].splittable = false;
    }
  }
  return rule;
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
  return without_unaddable_terms(std::move(builder.rule()), graph, op);
}

}  // namespace meshwright
