#include "ops/costs.h"

#include "ops/attention.h"
#include "ops/registry.h"

namespace meshwright {
namespace {

// In single precision, and in 16 bits.
std::pair<double, double> flop_rates(const Op& op, const Rates& rates) {
  const Work work = definition_of(op).work;
  if (work == Work::kConvolution) return {rates.convolution_flops, rates.half_convolution_flops};
  if (work != Work::kAttention) return {rates.matmul_flops, rates.half_matmul_flops};
  const auto dense = ops::as<ops::Attention>(op);
  if (dense && dense->dropout() > 0) return {rates.dropout_attention_flops, rates.half_dropout_attention_flops};
  return {rates.attention_flops, rates.half_attention_flops};
}

}  // namespace

double needed_flops(const Graph& graph, const Op& op, int64_t flops) {
  const auto attention = ops::as<ops::Attention>(op);
  if (!attention || !attention->causal() || flops == 0) return static_cast<double>(flops);
  auto length = [&](ops::Attention::Input which) {
    return static_cast<double>(graph.values[op.inputs[which]].shape[ops::Attention::kPositions]);
  };
  const double ratio = length(ops::Attention::kQuery) / length(ops::Attention::kKey);
  return static_cast<double>(flops) * (ratio <= 1 ? ratio / 2 : 1 - 1 / (2 * ratio));
}

double arithmetic_seconds(const Graph& graph, const Op& op, int64_t flops, const Rates& rates) {
  if (const double count = needed_flops(graph, op, flops); count > 0) {
    const auto [single, half] = flop_rates(op, rates);
    const int64_t size = item_size(graph.values[op.inputs[0]].dtype);
    if (size != 2) return count / single * (static_cast<double>(size) / 4);
    return half > 0 ? count / half : count / single * (rates.matmul_flops / rates.half_matmul_flops);
  }
  int64_t elements = 0;
  for (const auto* values : {&op.inputs, &op.outputs}) {
    for (const ValueId value : *values)
      elements = std::max(elements, value == kNoValue ? 0 : graph.values[value].elements());
  }
  const OpDefinition& definition = definition_of(op);
  if (definition.work == Work::kDraws) return static_cast<double>(elements) / rates.random_numbers;
  return static_cast<double>(elements) * definition.function_values / rates.function_values;
}

int64_t estimate_scratch(const Plan& plan, const Op& op) {
  const OpDefinition& definition = definition_of(op);
  if (definition.scratch != nullptr) return definition.scratch(plan, op);
  int64_t copies = 0;
  for (const BufferId id : op.inputs) {
    if (id != kNoValue && !definition.has(Trait::kAnyStrides) && !plan.buffers[id].strides.empty())
      copies += ops::largest_bytes(plan, id);
  }
  return copies;
}

}  // namespace meshwright
