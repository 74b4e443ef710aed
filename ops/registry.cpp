#include "ops/registry.h"

#include <algorithm>
#include <sstream>

namespace meshwright {
namespace ops {

Defining& Defining::rule(const ShardingRule& define) {
  for (const auto& [definition, overload] : named_) definition->rules[overload] = define;
  return *this;
}

Defining& Defining::decomposition(const OpDefinition::Decomposition& decompose) {
  for (const auto& [definition, overload] : named_) definition->decompositions[overload] = decompose;
  return *this;
}

Defining& Defining::traits(std::initializer_list<Trait> list) {
  for (const Named& each : named_) {
    for (const Trait trait : list) each.definition->traits |= 1U << static_cast<int>(trait);
  }
  return *this;
}

Defining Registry::operator()(std::string_view names) {
  std::vector<Defining::Named> named;
  std::istringstream words{std::string(names)};
  for (std::string word; words >> word;) {
    const OpName name(word.find("::") == std::string::npos ? "aten::" + word : word);
    named.push_back({&families[std::string(name.family())], std::string(name.overload())});
  }
  return Defining(std::move(named));
}

Defining Registry::containing(std::string_view part) {
  std::string names;
  for (const std::string_view name : aten_names()) {
    if (name.find(part) != std::string::npos) names.append(name).append(".* ");
  }
  return (*this)(names);
}

const Registry& registry() {
  static const Registry& all = *[] {
    auto* made = new Registry();  // Names refer to it until the process ends.
    for (const auto define : {define_attention, define_batched, define_convolutions, define_fused, define_indexing,
                              define_layouts, define_losses, define_matrices, define_norms, define_pointwise,
                              define_reductions, define_sources, define_spatial, define_micro_batches}) {
      define(*made);
    }
    return made;
  }();
  return all;
}

std::span<const std::string_view> aten_names() {
  static constexpr std::string_view kNames[] = {
  // NOLINT(modernize-avoid-c-arrays)
#include "aten_names.inc"
  };
  return kNames;
}

std::string spell(std::string_view spec, const std::map<char, std::string>& terms) {
  std::string spelled;
  for (const char c : spec) spelled += terms.contains(c) ? terms.at(c) : std::string(1, c);
  return spelled;
}

ShardingRule einsum(std::string spec, std::vector<std::vector<int>> linear) {
  return [spec = std::move(spec), linear = std::move(linear)](B& b) { b.einsum(spec).linear(linear); };
}

ShardingRule except(int arg, std::vector<std::vector<int>> linear) {
  return [arg, linear = std::move(linear)](B& b) { b.except(b.dims_arg(arg)).linear(linear); };
}

}  // namespace ops

const OpDefinition& find_definition(const OpName& name) {
  static const OpDefinition& unknown = *new OpDefinition();
  const auto& families = ops::registry().families;
  const auto found = families.find(name.family());
  const OpDefinition& definition = found == families.end() ? unknown : found->second;
  name.definition().store(&definition, std::memory_order_release);
  return definition;
}

bool is_aten(const OpName& name) { return name.text().starts_with("aten::"); }

bool is_built_in(const OpName& name) { return is_aten(name) || name.text().starts_with("meshwright::"); }

}  // namespace meshwright
