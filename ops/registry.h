#pragma once

#include "ops/definition.h"
#include "ops/rule_builder.h"

// What the families' files define their ops with. Each rule needs a sample in tests/ops/rule_samples.py, which checks
// every signature that it yields against the op itself.
namespace meshwright::ops {

using B = RuleBuilder;
using ShardingRule = OpDefinition::ShardingRule;
using enum Trait;

// Adds to the definitions of one or several ops. A rule or a decomposition holds for the named overload alone, or for
// all if the name ends in .*
class Defining {
 public:
  struct Named {
    OpDefinition* definition;
    std::string overload;
  };
  explicit Defining(std::vector<Named> named) : named_(std::move(named)) {}

  Defining& rule(const ShardingRule& define);
  Defining& decomposition(const OpDefinition::Decomposition& decompose);
  Defining& traits(std::initializer_list<Trait> list);
  Defining& formula(size_t args, Real (*spell)(FormulaArgs&), PointwiseFormula::Kind kind = {}) {
    return set(&OpDefinition::formula, {args, spell, kind});
  }
  Defining& work(Work kind) { return set(&OpDefinition::work, kind); }
  Defining& cost(double function_values) { return set(&OpDefinition::function_values, function_values); }
  Defining& scratch(int64_t (*estimate)(const Plan&, const Op&)) { return set(&OpDefinition::scratch, estimate); }
  Defining& results(void (*order)(const Op&, ResultOrder&)) { return set(&OpDefinition::order_results, order); }
  Defining& view(std::optional<Ints> (*strides)(const Op&, const ViewEnds&)) {
    return set(&OpDefinition::view_strides, strides);
  }
  Defining& image_input(size_t index) { return set(&OpDefinition::image_input, index); }

 private:
  template <class Field>
  Defining& set(Field OpDefinition::*field, const std::type_identity_t<Field>& value) {
    for (const Named& each : named_) each.definition->*field = value;
    return *this;
  }

  std::vector<Named> named_;
};

class Registry {
 public:
  // `names` are separated by spaces. Those without a namespace are ATen's.
  Defining operator()(std::string_view names);
  // Every op of ATen's whose name holds `part`, also those that a later PyTorch adds.
  Defining containing(std::string_view part);

  std::map<std::string, OpDefinition, std::less<>> families;
};

const Registry& registry();

void define_attention(Registry& op);
void define_batched(Registry& op);
void define_convolutions(Registry& op);
void define_fused(Registry& op);
void define_indexing(Registry& op);
void define_layouts(Registry& op);
void define_losses(Registry& op);
void define_matrices(Registry& op);
void define_norms(Registry& op);
void define_pointwise(Registry& op);
void define_reductions(Registry& op);
void define_sources(Registry& op);
void define_spatial(Registry& op);
void define_micro_batches(Registry& op);

// The names of ATen's ops in the PyTorch that is built against, without a namespace.
std::span<const std::string_view> aten_names();

// Writes out each character of `spec` that `terms` explains.
std::string spell(std::string_view spec, const std::map<char, std::string>& terms);
ShardingRule einsum(std::string spec, std::vector<std::vector<int>> linear = {});
// Every dimension is shared but those that argument `arg` names.
ShardingRule except(int arg, std::vector<std::vector<int>> linear = {});
inline void pointwise(B& b) { b.pointwise(); }

inline int64_t largest_bytes(const Plan& plan, BufferId id) {
  return id == kNoValue ? 0 : plan.buffers[id].largest_bytes(plan.micro_batches);
}

}  // namespace meshwright::ops
