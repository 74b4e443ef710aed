#include "autoparallel/options.h"

#include <algorithm>

#include "autoparallel/factor_classes.h"

namespace meshwright {
namespace {

// Keeps the items that satisfy `wanted`, unless none does.
template <class Item, class Wanted>
void prefer(std::vector<Item>& items, Wanted wanted) {
  if (std::ranges::any_of(items, wanted)) std::erase_if(items, [&](const Item& item) { return !wanted(item); });
}

std::vector<Sbp> input_options(const Graph& graph, const Analysis& analysis, const GraphInput& input,
                               const std::optional<Sbp>& placement) {
  if (placement && input.successor < 0) return {*placement};  // Only a run that replaces a value may move it.
  std::vector<Sbp> options = analysis.splits[input.value];
  options.insert(options.begin(), Sbp::broadcast());
  if (!placement) return options;
  if (placement->is_split() && std::ranges::count(options, *placement) == 0) options.push_back(*placement);
  // An accumulator, such as a gradient between two backward passes, need not be reduced yet.
  if (!input.weight && *placement == Sbp::partial() && graph.values[input.value].dtype != DType::kBool) {
    options.push_back(*placement);
  }
  return options;
}

void pin_data(const Graph& graph, const FactorClasses& classes, int ranks, Options& options) {
  const std::optional<int> batch = classes.batch(ranks);
  if (!batch) {
    if (classes.has_work()) {
      options.notices.emplace_back("parallel.data is relaxed for one graph: it has no batch of more than one row");
    }
    return;
  }
  for (size_t op = 0; op < graph.ops.size(); ++op) {
    prefer(options.signatures[op], [&](const Signature& s) { return classes.of(graph.ops[op], s) == batch; });
  }
}

void pin_tensor(const Graph& graph, const Analysis& analysis, const FactorClasses& classes, Options& options) {
  bool honoured = false;
  for (size_t op = 0; op < graph.ops.size(); ++op) {
    if (!analysis.rules[op] || analysis.rules[op]->flops == 0) continue;
    auto divides_weight = [&](const Signature& signature) {
      const std::optional<int> found = classes.of(graph.ops[op], signature);
      return found && classes.indexes_weight(*found);
    };
    prefer(options.signatures[op], divides_weight);
    honoured = honoured || divides_weight(options.signatures[op].front());
  }
  for (size_t index = 0; index < graph.inputs.size(); ++index) {
    const GraphInput& input = graph.inputs[index];
    if (input.weight && graph.values[input.value].rank() > 1) {
      prefer(options.inputs[index], [](const Sbp& sbp) { return sbp.is_split(); });
    }
  }
  if (!honoured && classes.has_work()) {
    options.notices.emplace_back("parallel.tensor is relaxed for one graph: none of its matmuls uses a weight");
  }
}

}  // namespace

Options list_options(const Graph& graph, const Analysis& analysis, const Placements& placements, const Pins& pins,
                     int ranks) {
  Options options{analysis.signatures};
  for (size_t index = 0; index < graph.inputs.size(); ++index) {
    options.inputs.push_back(input_options(graph, analysis, graph.inputs[index], placements[index]));
  }
  if (pins.random_plan || ranks == 1) return options;

  // Giving one rank everything is legal, but divides nothing.
  for (auto& choices : options.signatures) prefer(choices, [](auto& s) { return !s.splits() || s.extent > 1; });
  for (auto& choices : options.inputs) prefer(choices, [](const Sbp& sbp) { return sbp.extent != 1; });

  if (pins.data == ranks || pins.tensor == 1) {
    pin_data(graph, FactorClasses(graph, analysis), ranks, options);
  } else if (pins.tensor == ranks || pins.data == 1) {
    pin_tensor(graph, analysis, FactorClasses(graph, analysis), options);
  }
  return options;
}

}  // namespace meshwright
