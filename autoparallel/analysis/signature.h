#pragma once

#include <vector>

#include "autoparallel/analysis/refine.h"
#include "ops/rule.h"

namespace meshwright {

// One way to run an op on a mesh axis: the state that it needs of each input, and leaves each output in.
struct Signature {
  std::vector<Sbp> inputs;
  std::vector<Sbp> outputs;
  Sbp loop;  // If it splits, its `dim` is the rule's factor.

  bool splits() const { return loop.is_split(); }
  bool operator==(const Signature&) const = default;
};

// A graph's rules, and the factors that follow from them.
struct RefinedRules {
  std::vector<std::optional<Rule>> rules;  // By op.
  Refinement cuts;
};

RefinedRules analyse(const Graph& graph);

// Those of op number `index` on an axis of `ranks` ranks. The first is all broadcast.
std::vector<Signature> signatures_of(const Graph& graph, const RefinedRules& refined, size_t index, int ranks);
// Those in which rows travel to the ranks that hold their groups, or ids to those that hold a table's rows.
std::vector<Signature> routed_signatures_of(const Graph& graph, const RefinedRules& refined, size_t index, int ranks);
bool routes(const Op& op, const Signature& signature);
// One rank does it all. A single number stays on every rank.
Signature sole_signature(const Graph& graph, const Op& op, int place);
// Those that refinement found.
std::vector<Sbp> splits_of(const Graph& graph, const RefinedRules& refined, ValueId value, int ranks);

// The instruction that runs an op with one signature for each mesh axis. Its operands are still the graph's values.
Compute compute_of(const Op& op, const std::optional<Rule>& rule, const std::vector<Signature>& signatures,
                   const Mesh& mesh);

}  // namespace meshwright
