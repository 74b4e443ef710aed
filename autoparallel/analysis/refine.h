#pragma once

#include <optional>
#include <vector>

#include "ops/rule.h"

namespace meshwright {

// The places at which a size is known to factor, each given as the product of all that lies outside it: a QKV
// dimension of 3 x 8 heads x 64 has the cuts 1, 3, 24 and 1536. They ascend, but need not divide one another.
using Cuts = std::vector<int64_t>;

struct Refinement {
  std::vector<std::vector<Cuts>> dims;     // By value and dimension.
  std::vector<std::vector<Cuts>> factors;  // By op and factor of its rule.
};

// Spreads each boundary that any rule sees to every dimension that the rules connect it with.
Refinement refine(const Graph& graph, const std::vector<std::optional<Rule>>& rules);

// The middle term of [outer, extent, rest].
struct SubFactor {
  int64_t outer = 1;
  int64_t extent = 1;

  bool operator==(const SubFactor&) const = default;
};

// What is worth splitting over `ranks` ranks, outermost first: the stretches between neighbouring cuts and, where the
// first is too short to go round, the shortest longer one that does.
std::vector<SubFactor> sub_factors(const Cuts& cuts, int ranks);

}  // namespace meshwright
