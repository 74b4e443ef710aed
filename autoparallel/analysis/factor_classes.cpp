#include "autoparallel/analysis/factor_classes.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/disjoint_sets.h"

namespace meshwright {
namespace {

struct Class {
  bool indexes_weight = false;
  int64_t extent = 0;
  double flops = 0;
  std::vector<size_t> heavy_ops;
  int64_t operands = 0;  // That it splits in them. Time splits only the queries of an attention, and the batch all.
  Sbp place;             // In the first of them.
  FactorKind kind = FactorKind::kOther;
  bool positions = false;
};

// Numbers each value's splits as they are met, so from the first values on and from the outermost factor inwards.
class SplitNumbers {
 public:
  explicit SplitNumbers(size_t values) : known_(values) {}

  // Unites the splits of one signature, and returns one of them. Nothing if it has none.
  std::optional<int> unite(const Op& op, const Signature& signature) {
    std::optional<int> first;
    auto visit = [&](const std::vector<ValueId>& values, const std::vector<Sbp>& states) {
      for (size_t i = 0; i < values.size(); ++i) {
        if (!states[i].is_split()) continue;
        const int id = number(values[i], states[i]);
        sets.unite(first.value_or(id), id);
        first = id;
      }
    };
    visit(op.inputs, signature.inputs);
    visit(op.outputs, signature.outputs);
    return first;
  }

  DisjointSets sets;
  std::vector<ValueId> owners;  // By number.

 private:
  int number(ValueId value, const Sbp& split) {
    for (const auto& [state, id] : known_[value]) {
      if (state == split) return id;
    }
    owners.push_back(value);
    return known_[value].emplace_back(split, sets.add()).second;
  }

  std::vector<std::vector<std::pair<Sbp, int>>> known_;
};

}  // namespace

FactorClasses::FactorClasses(const Graph& graph, const RefinedRules& refined, const std::vector<Provenance>& provenance,
                             int64_t wanted_rows)
    : loops_(graph.ops.size()) {
  SplitNumbers splits(graph.values.size());
  std::vector<std::vector<int>> ids(graph.ops.size());
  for (size_t op = 0; op < graph.ops.size(); ++op) {
    for (const Signature& signature : signatures_of(graph, refined, op, 1)) {
      const std::optional<int> id = signature.loop.extent > 1 ? splits.unite(graph.ops[op], signature) : std::nullopt;
      if (!id) continue;
      loops_[op].push_back({signature.loop});
      ids[op].push_back(*id);
    }
  }

  std::map<int, Class> classes;
  for (int id = 0; id < splits.sets.size(); ++id) {
    if (provenance[splits.owners[id]].weight)
      classes[splits.sets.find(id)] = {.indexes_weight = true, .kind = FactorKind::kWeight};
  }
  for (size_t op = 0; op < graph.ops.size(); ++op) {
    for (size_t loop = 0; loop < ids[op].size(); ++loop) {
      Class& own = classes[ids[op][loop] = splits.sets.find(ids[op][loop])];
      own.extent = loops_[op][loop].split.extent;
      if (const Factor& factor = refined.rules[op]->factors[loops_[op][loop].split.dim]; factor.positions) {
        own.positions = true;
        positions_ = std::max(positions_, factor.extent);
      }
      if (refined.rules[op]->flops == 0 || (!own.heavy_ops.empty() && own.heavy_ops.back() == op)) continue;
      own.flops += static_cast<double>(refined.rules[op]->flops);
      if (own.heavy_ops.empty()) own.place = loops_[op][loop].split;
      own.heavy_ops.push_back(op);
      own.operands += std::ranges::count_if(refined.rules[op]->inputs, [&](const OperandFactors& dims) {
        return std::ranges::any_of(dims, [&](const DimFactors& factors) {
          return std::ranges::count(factors, loops_[op][loop].split.dim) > 0;
        });
      });
    }
  }

  std::vector<Class*> ranked;
  for (auto& [id, each] : classes) {
    if (!each.indexes_weight && each.flops > 0) ranked.push_back(&each);
  }
  auto merit = [&](const Class* each) {
    return std::tuple(each->flops, each->operands, each->extent >= wanted_rows, -each->place.dim, -each->place.outer);
  };
  std::ranges::stable_sort(ranked, std::greater(), merit);
  std::vector<bool> divided(graph.ops.size());
  for (Class* each : ranked) {
    if (std::ranges::any_of(each->heavy_ops, [&](size_t op) { return divided[op]; })) continue;
    // What is left beside a real batch is some small matmul, such as the one that makes rotary embeddings.
    if (each->flops < ranked.front()->flops / 100) break;
    for (const size_t op : each->heavy_ops) divided[op] = true;
    each->kind = FactorKind::kBatch;
    if (rows_ > 0) continue;
    rows_ = each->extent;
    batch_is_positions_ = each->positions;
  }
  for (auto& [id, each] : classes) {
    if (each.positions && each.kind == FactorKind::kOther) each.kind = FactorKind::kPosition;
  }
  for (size_t op = 0; op < graph.ops.size(); ++op) {
    for (size_t loop = 0; loop < ids[op].size(); ++loop) loops_[op][loop].kind = classes[ids[op][loop]].kind;
  }
}

FactorKind FactorClasses::kind(size_t op, const Sbp& loop) const {
  auto found = std::ranges::find(loops_[op], loop, &Loop::split);
  if (found == loops_[op].end() && loop.extent > 1) {
    found = std::ranges::find_if(loops_[op], [&](const Loop& known) { return known.split.dim == loop.dim; });
  }
  return found == loops_[op].end() ? FactorKind::kOther : found->kind;
}

bool FactorClasses::has_batch(size_t op) const {
  return std::ranges::count(loops_[op], FactorKind::kBatch, &Loop::kind) > 0;
}

}  // namespace meshwright
