#include "autoparallel/signature.h"

#include <algorithm>

namespace meshwright {
namespace {

Signature all_broadcast(const Op& op) {
  return {std::vector<Sbp>(op.inputs.size()), std::vector<Sbp>(op.outputs.size())};
}

std::optional<Sbp> find_split(const Rule& rule, const OperandFactors& dims, int wanted, SubFactor part) {
  for (int dim = 0; dim < std::ssize(dims); ++dim) {
    int64_t outer = part.outer;
    for (const int factor : dims[dim]) {
      if (factor == wanted) return Sbp::split(dim, outer, part.extent);
      outer *= rule.factors[factor].extent;
    }
  }
  return std::nullopt;
}

std::optional<Signature> split_signature(const Op& op, const Rule& rule, int factor, SubFactor part, int ranks) {
  Signature signature{{}, {}, factor, part.extent};
  for (const OperandFactors& dims : rule.inputs) {
    signature.inputs.push_back(find_split(rule, dims, factor, part).value_or(Sbp::broadcast()));
  }
  bool summed = false;
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    const Sbp otherwise = op.outputs[i] == kNoValue ? Sbp::broadcast() : Sbp::partial(rule.reduction);
    signature.outputs.push_back(find_split(rule, rule.outputs[i], factor, part).value_or(otherwise));
    summed = summed || signature.outputs.back().is_partial();
  }
  if (summed && rule.addend) {
    if (part.extent < ranks) return std::nullopt;  // An idle rank would drop its term of the addend.
    signature.inputs[*rule.addend] = Sbp::partial();
  }
  return signature;
}

// A sum commutes with an op only while the element type stays the same.
std::optional<Signature> linear_signature(const Graph& graph, const Op& op, const std::vector<int>& group) {
  const DType dtype = graph.values[op.outputs[0]].dtype;
  Signature signature = all_broadcast(op);
  for (const int input : group) {
    if (dtype == DType::kBool || graph.values[op.inputs[input]].dtype != dtype) return std::nullopt;
    signature.inputs[input] = Sbp::partial();
  }
  signature.outputs[0] = Sbp::partial();
  return signature;
}

std::vector<Signature> derive(const Graph& graph, const Op& op, const Rule& rule, const std::vector<Cuts>& cuts,
                              int ranks) {
  std::vector<Signature> signatures = {all_broadcast(op)};
  auto offer = [&](std::optional<Signature> signature) {
    if (signature) signatures.push_back(std::move(*signature));
  };
  for (int factor = 0; factor < std::ssize(rule.factors); ++factor) {
    if (!rule.factors[factor].splittable) continue;
    for (const SubFactor part : sub_factors(cuts[factor], ranks)) offer(split_signature(op, rule, factor, part, ranks));
  }
  for (const std::vector<int>& group : rule.linear) offer(linear_signature(graph, op, group));
  return signatures;
}

}  // namespace

int64_t Signature::share(int64_t amount, int ranks, int rank) const {
  return splits() ? amount / extent * share_of(extent, ranks, rank).length : amount;
}

Analysis analyse(const Graph& graph, int ranks) {
  Analysis analysis;
  for (const Op& op : graph.ops) analysis.rules.push_back(find_rule(graph, op));
  const Refinement refined = refine(graph, analysis.rules);

  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Op& op = graph.ops[index];
    const std::optional<Rule>& rule = analysis.rules[index];
    analysis.signatures.push_back(rule && ranks > 1 ? derive(graph, op, *rule, refined.factors[index], ranks)
                                                    : std::vector{all_broadcast(op)});
  }
  analysis.splits.resize(graph.values.size());
  for (size_t value = 0; value < graph.values.size(); ++value) {
    if (ranks == 1 || graph.values[value].elements() == 0) continue;
    for (int dim = 0; dim < graph.values[value].rank(); ++dim) {
      for (const SubFactor part : sub_factors(refined.dims[value][dim], ranks)) {
        analysis.splits[value].push_back(Sbp::split(dim, part.outer, part.extent));
      }
    }
  }
  return analysis;
}

Op localise(Op op, const Rule& rule, const Signature& signature, int ranks, int rank) {
  for (const SizeArg& size : rule.size_args) {
    if (size.factor != signature.factor) continue;
    Arg& arg = op.args[size.arg];
    int64_t& number = size.element < 0 ? std::get<int64_t>(arg) : std::get<Ints>(arg)[size.element];
    number = signature.share(number, ranks, rank);
  }
  return op;
}

}  // namespace meshwright
