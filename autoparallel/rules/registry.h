#pragma once

#include <functional>

#include "autoparallel/rule_builder.h"

// The sharding rules, with a file for each family of ops. Each entry needs a sample in
// tests/autoparallel/rule_samples.py, which checks every signature that it yields against the op itself.
namespace meshwright::rules {

using B = RuleBuilder;
using Define = std::function<void(B&)>;
// A key that ends in .* stands for every overload. In-place ops use the entry of their plain twin.
using Registry = std::map<std::string, Define, std::less<>>;

void add_indexing(Registry& rules);
void add_layers(Registry& rules);
void add_layouts(Registry& rules);
void add_matrices(Registry& rules);
void add_pointwise(Registry& rules);
void add_reductions(Registry& rules);
void add_spatial(Registry& rules);

// Writes out each character of `spec` that `terms` explains.
inline std::string spell(std::string_view spec, const std::map<char, std::string>& terms) {
  std::string spelled;
  for (const char c : spec) spelled += terms.contains(c) ? terms.at(c) : std::string(1, c);
  return spelled;
}

inline Define einsum(std::string spec, std::vector<std::vector<int>> linear = {}) {
  return [spec = std::move(spec), linear = std::move(linear)](B& b) { b.einsum(spec).linear(linear); };
}

// Every dimension is shared but those that argument `arg` names.
inline Define except(int arg, std::vector<std::vector<int>> linear = {}) {
  return [arg, linear = std::move(linear)](B& b) { b.except(b.dims_arg(arg)).linear(linear); };
}

}  // namespace meshwright::rules
