#include "autoparallel/analysis/signature.h"

#include <algorithm>

#include "ops/indexing.h"
#include "ops/matrices.h"
#include "ops/routing.h"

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
  Signature signature{{}, {}, Sbp::split(factor, part.outer, part.extent)};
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

// A sum commutes with an op only while the element type stays the same, or becomes a wider float.
std::optional<Signature> linear_signature(const Graph& graph, const Op& op, const std::vector<int>& group) {
  const DType dtype = graph.values[op.outputs[0]].dtype;
  Signature signature = all_broadcast(op);
  for (const int input : group) {
    const DType given = graph.values[op.inputs[input]].dtype;
    const bool widens = is_floating(given) && is_floating(dtype) && item_size(given) < item_size(dtype);
    if (dtype == DType::kBool || (given != dtype && !widens)) return std::nullopt;
    signature.inputs[input] = Sbp::partial();
  }
  signature.outputs[0] = Sbp::partial();
  return signature;
}

// Where the work grows along a factor, each rank takes a part of every block. The last then has at most one block's
// share more than the first.
std::optional<SubFactor> dealt_in_blocks(int64_t extent) {
  constexpr int64_t kMostBlocks = 16;
  constexpr int64_t kLeastBlock = 16;
  for (int64_t blocks = std::min(kMostBlocks, extent / kLeastBlock); blocks > 1; --blocks) {
    if (extent % blocks == 0) return SubFactor{blocks, extent / blocks};
  }
  return std::nullopt;
}

// Its ids are split in any way, and its table by rows.
std::vector<Signature> routed_accesses(const Graph& graph, const RefinedRules& refined, size_t index, int ranks) {
  const ops::RowAccess access{{graph.ops[index]}};
  const Sbp table = Sbp::split(0, 1, graph.values[access.op.inputs[ops::RowAccess::kTable]].shape[0]);
  std::vector<Signature> routed;
  if (table.extent < ranks) return routed;
  for (const Sbp& ids : splits_of(graph, refined, access.op.inputs[ops::RowAccess::kIds], ranks)) {
    if (ids.extent < ranks) continue;
    routed.push_back(access.adds() ? Signature{{table, ids, ids}, {table}, table}
                                   : Signature{{table, ids}, {ids}, table});
  }
  return routed;
}

}  // namespace

RefinedRules analyse(const Graph& graph) {
  RefinedRules refined;
  for (const Op& op : graph.ops) refined.rules.push_back(find_rule(graph, op));
  refined.cuts = refine(graph, refined.rules);
  return refined;
}

std::vector<Signature> signatures_of(const Graph& graph, const RefinedRules& refined, size_t index, int ranks) {
  const Op& op = graph.ops[index];
  std::vector<Signature> signatures = {all_broadcast(op)};
  if (!refined.rules[index]) return signatures;
  const Rule& rule = *refined.rules[index];
  auto offer = [&](std::optional<Signature> signature) {
    if (signature) signatures.push_back(std::move(*signature));
  };
  for (int factor = 0; factor < std::ssize(rule.factors); ++factor) {
    if (!rule.factors[factor].splittable) continue;
    for (const SubFactor part : sub_factors(refined.cuts.factors[index][factor], ranks)) {
      offer(split_signature(op, rule, factor, part, ranks));
    }
    if (!rule.factors[factor].triangular || ranks == 1) continue;
    if (const std::optional<SubFactor> part = dealt_in_blocks(rule.factors[factor].extent))
      offer(split_signature(op, rule, factor, *part, ranks));
  }
  for (const std::vector<int>& group : rule.linear) offer(linear_signature(graph, op, group));
  return signatures;
}

std::vector<Signature> routed_signatures_of(const Graph& graph, const RefinedRules& refined, size_t index, int ranks) {
  const Op& op = graph.ops[index];
  if (ops::is<ops::RowAccess>(op)) return routed_accesses(graph, refined, index, ranks);
  std::vector<Signature> routed;
  if (!ops::is<ops::Grouped>(op)) return routed;
  const std::vector<Signature> plain = signatures_of(graph, refined, index, ranks);
  for (const Signature& by_rows : plain) {
    for (const Signature& by_groups : plain) {
      if (!by_rows.inputs[ops::Grouped::kGroups].is_split() || !by_groups.inputs[ops::Grouped::kHeld].is_split())
        continue;
      Signature& both = routed.emplace_back(by_rows);
      for (const auto side : {&Signature::inputs, &Signature::outputs}) {
        std::ranges::transform(both.*side, by_groups.*side, (both.*side).begin(),
                               [](const Sbp& own, const Sbp& other) { return other.is_split() ? other : own; });
      }
    }
  }
  return routed;
}

bool routes(const Op& op, const Signature& signature) { return ops::routes(op, signature.inputs); }

Signature sole_signature(const Graph& graph, const Op& op, int place) {
  const Sbp sole = Sbp::only_on(place);
  Signature signature{{}, std::vector(op.outputs.size(), sole), sole};
  for (const ValueId value : op.inputs)
    signature.inputs.push_back(value != kNoValue && graph.values[value].rank() > 0 ? sole : Sbp::broadcast());
  return signature;
}

std::vector<Sbp> splits_of(const Graph& graph, const RefinedRules& refined, ValueId value, int ranks) {
  std::vector<Sbp> splits;
  for (int dim = 0; graph.values[value].elements() > 0 && dim < graph.values[value].rank(); ++dim) {
    for (const SubFactor part : sub_factors(refined.cuts.dims[value][dim], ranks)) {
      splits.push_back(Sbp::split(dim, part.outer, part.extent));
    }
  }
  return splits;
}

Compute compute_of(const Op& op, const std::optional<Rule>& rule, const std::vector<Signature>& signatures,
                   const Mesh& mesh) {
  Compute compute{op, {.mesh = mesh}};
  for (const Signature& signature : signatures) compute.loops.layout.push_back(signature.loop);
  if (!rule) return compute;
  for (const Factor& factor : rule->factors) compute.loops.type.shape.push_back(factor.extent);
  if (rule->factors.empty() && signatures.at(0).loop.is_sole()) compute.loops.type.shape = {1};
  compute.size_args = rule->size_args;
  compute.flops = rule->flops;
  compute.view = rule->view;
  return compute;
}

}  // namespace meshwright
