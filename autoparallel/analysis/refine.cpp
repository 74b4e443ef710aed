#include "autoparallel/analysis/refine.h"

#include <algorithm>

namespace meshwright {
namespace {

// Sizes joined by the knowledge that one is a factor of another.
class Network {
 public:
  int add(Cuts& cuts, int64_t size) {
    cuts = size > 1 ? Cuts{1, size} : Cuts{1};
    nodes_.push_back({&cuts, size});
    return static_cast<int>(nodes_.size() - 1);
  }

  void link(int dim, int factor, int64_t outer) {
    nodes_[dim].parts.push_back({factor, outer});
    nodes_[factor].wholes.push_back({dim, outer});
  }

  void cut(int node, int64_t place) {
    Cuts& cuts = *nodes_[node].cuts;
    const auto at = std::ranges::lower_bound(cuts, place);
    if (at != cuts.end() && *at == place) return;
    cuts.insert(at, place);
    fresh_.emplace_back(node, place);
  }

  void spread() {
    while (!fresh_.empty()) {
      const auto [node, place] = fresh_.back();
      fresh_.pop_back();
      for (const Link& whole : nodes_[node].wholes) cut(whole.node, whole.outer * place);
      for (const Link& part : nodes_[node].parts) {
        const bool inside = place % part.outer == 0 && nodes_[part.node].size % (place / part.outer) == 0;
        if (inside) cut(part.node, place / part.outer);
      }
    }
  }

 private:
  struct Link {
    int node;
    int64_t outer;
  };
  struct Node {
    Cuts* cuts;
    int64_t size;
    std::vector<Link> parts;
    std::vector<Link> wholes;
  };

  std::vector<Node> nodes_;
  std::vector<std::pair<int, int64_t>> fresh_;
};

}  // namespace

Refinement refine(const Graph& graph, const std::vector<std::optional<Rule>>& rules) {
  Refinement refined{std::vector<std::vector<Cuts>>(graph.values.size()),
                     std::vector<std::vector<Cuts>>(graph.ops.size())};
  Network network;
  std::vector<std::vector<int>> dim_nodes(graph.values.size());
  for (size_t value = 0; value < graph.values.size(); ++value) {
    const Shape& shape = graph.values[value].shape;
    refined.dims[value].resize(shape.size());
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      dim_nodes[value].push_back(network.add(refined.dims[value][dim], shape[dim]));
    }
  }

  for (size_t index = 0; index < graph.ops.size(); ++index) {
    if (!rules[index]) continue;
    const Rule& rule = *rules[index];
    refined.factors[index].resize(rule.factors.size());
    std::vector<int> factor_nodes;
    for (size_t factor = 0; factor < rule.factors.size(); ++factor) {
      factor_nodes.push_back(network.add(refined.factors[index][factor], rule.factors[factor].extent));
    }
    auto connect = [&](ValueId value, const OperandFactors& dims) {
      for (size_t dim = 0; dim < dims.size(); ++dim) {
        int64_t outer = 1;
        for (const int factor : dims[dim]) {
          if (rule.factors[factor].splittable) network.link(dim_nodes[value][dim], factor_nodes[factor], outer);
          outer *= rule.factors[factor].extent;
          network.cut(dim_nodes[value][dim], outer);
        }
      }
    };
    const Op& op = graph.ops[index];
    for (size_t i = 0; i < op.inputs.size(); ++i) connect(op.inputs[i], rule.inputs[i]);
    for (size_t i = 0; i < op.outputs.size(); ++i) connect(op.outputs[i], rule.outputs[i]);
  }
  network.spread();
  return refined;
}

std::vector<SubFactor> sub_factors(const Cuts& cuts, int ranks) {
  if (cuts.size() == 1) return {{1, 1}};
  std::vector<SubFactor> found;
  for (auto low = cuts.begin(); low != cuts.end(); ++low) {
    for (auto high = low + 1; high != cuts.end(); ++high) {
      auto between = [&](int64_t cut) { return cut % *low == 0 && *high % cut == 0; };
      if (*high % *low == 0 && std::none_of(low + 1, high, between)) found.push_back({*low, *high / *low});
    }
  }
  if (found.front().extent < ranks) {
    const auto enough = std::ranges::find_if(cuts, [&](int64_t cut) { return cut % ranks == 0; });
    if (enough != cuts.end() && std::ranges::count(found, SubFactor{1, *enough}) == 0) found.push_back({1, *enough});
  }
  return found;
}

}  // namespace meshwright
