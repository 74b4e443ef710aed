#include "planner/stages/forward_order.h"

#include <algorithm>
#include <climits>
#include <map>
#include <set>

#include "autoparallel/cost/cost_model.h"

namespace meshwright {
namespace {

constexpr int kNowhere = -1;

void pull_to_users(const StepAnalysis& analysis, std::vector<int>& numbers) {
  const Graph& graph = analysis.graph();
  std::vector<int> least(graph.ops.size(), INT_MAX);
  for (size_t index = graph.ops.size(); index-- > 0;) {
    if (numbers[index] == kNowhere && least[index] < INT_MAX) numbers[index] = least[index];
    if (numbers[index] == kNowhere) continue;
    for (const ValueId value : graph.ops[index].inputs) {
      if (value == kNoValue) continue;
      int& maker = least[analysis.provenance[value].maker];
      maker = std::min(maker, numbers[index]);
    }
  }
}

class Placer {
 public:
  explicit Placer(const StepAnalysis& analysis)
      : analysis_(analysis),
        graph_(analysis.graph()),
        at_(graph_.ops.size(), kNowhere),
        anchored_(graph_.ops.size()),
        revisits_(graph_.ops.size()),
        uses_(graph_.values.size()) {}

  ForwardOrder run() && {
    for (size_t index = 0; index < graph_.ops.size(); ++index) place_forward(index);
    for (size_t index = 0; index < graph_.ops.size(); ++index) place_beside_weight(index);
    pull_to_users(analysis_, at_);
    for (size_t index = 0; index < graph_.ops.size(); ++index) note_uses(index);
    for (size_t index = 0; index < graph_.ops.size(); ++index) {
      if (at_[index] == kNowhere && is_after_backward(index)) place_after_forward(index);
    }
    float_to_users(analysis_, at_);
    forward_order_.position_of = std::move(at_);
    return std::move(forward_order_);
  }

 private:
  const Provenance& origin(ValueId value) const { return analysis_.provenance[value]; }
  std::vector<ValueId> inputs(size_t index) const {
    std::vector<ValueId> present = graph_.ops[index].inputs;
    std::erase(present, kNoValue);
    return present;
  }
  bool is_after_backward(size_t index) const {
    return std::ranges::any_of(graph_.ops[index].outputs,
                               [&](ValueId value) { return value != kNoValue && origin(value).from_gradient; });
  }

  void note_uses(size_t index) {
    if (at_[index] == kNowhere) return;
    for (const auto* values : {&graph_.ops[index].inputs, &graph_.ops[index].outputs}) {
      for (const ValueId value : *values) {
        if (value != kNoValue) uses_[origin(value).root].insert(at_[index]);
      }
    }
  }

  void place_forward(size_t index) {
    const Op& op = graph_.ops[index];
    if (op.backward || is_after_backward(index) || analysis_.passes_weight(index)) return;
    int latest = kNowhere;
    bool all_revisit = true;
    bool parameterised = false;
    ValueId weight = kNoValue;
    for (const ValueId value : inputs(index)) {
      const int maker = origin(value).maker;
      if (anchored_[maker]) {
        latest = std::max(latest, at_[maker]);
        all_revisit = all_revisit && revisits_[maker];
      } else if (origin(value).from_weight) {
        parameterised = true;
        if (origin(value).weight && weight == kNoValue) weight = origin(value).root;
      }
    }
    const bool layer = parameterised && analysis_.flops(index) > 0;
    const bool pinned = op.module >= 0 && graph_.modules[op.module].stage >= 0;
    if (latest == kNowhere && !layer && !(analysis_.classes.has_batch(index) && (weight != kNoValue || pinned))) return;
    anchored_[index] = true;

    const int next = static_cast<int>(forward_order_.positions.size());
    if (weight != kNoValue) {
      at_[index] = first_uses_.try_emplace({weight, op.module, analysis_.flops(index) > 0}, next).first->second;
    } else {
      at_[index] = latest != kNowhere && (all_revisit || analysis_.step.places[index].slot >= 0) ? latest : next;
    }
    revisits_[index] = at_[index] != next && (weight != kNoValue || all_revisit);
    if (at_[index] == next) forward_order_.positions.push_back({static_cast<int>(index), layer});
    note_uses(index);
  }

  // A penalty on the weights, or their decay, is worked out where they lie.
  void place_beside_weight(size_t index) {
    if (at_[index] != kNowhere || graph_.ops[index].backward || is_after_backward(index) ||
        analysis_.passes_weight(index))
      return;
    for (const ValueId value : inputs(index)) {
      const std::set<int>& uses = uses_[origin(value).root];
      const int beside = origin(value).weight ? (uses.empty() ? kNowhere : *uses.begin()) : at_[origin(value).maker];
      at_[index] = std::max(at_[index], beside);
    }
  }

  void place_after_forward(size_t index) {
    int position = INT_MAX;
    if (!graph_.ops[index].backward) {
      int64_t largest = -1;
      for (const ValueId value : inputs(index)) {
        if (at_[origin(value).maker] == kNowhere || graph_.values[value].elements() <= largest) continue;
        largest = graph_.values[value].elements();
        position = at_[origin(value).maker];
      }
      // The clipping factor alone is no reason to put a state's update beside it.
      const bool telling =
          graph_.ops[index].outputs[0] == kNoValue || largest >= graph_.values[graph_.ops[index].outputs[0]].elements();
      if (telling && position < INT_MAX) at_[index] = position;
      return;
    }
    for (const ValueId value : inputs(index)) {
      if (origin(value).from_gradient && at_[origin(value).maker] != kNowhere)
        position = std::min(position, at_[origin(value).maker]);
    }
    // The gradient has come down to `reached`. Each saved value draws it on to its own last use before that.
    const int reached = position;
    for (const ValueId value : inputs(index)) {
      const std::set<int>& uses = uses_[origin(value).root];
      if (const auto above = uses.upper_bound(reached); above != uses.begin())
        position = std::min(position, *std::prev(above));
    }
    if (position < INT_MAX) at_[index] = position;
  }

  const StepAnalysis& analysis_;
  const Graph& graph_;
  ForwardOrder forward_order_;
  // By op.
  std::vector<int> at_;
  std::vector<bool> anchored_;
  std::vector<bool> revisits_;
  std::vector<std::set<int>> uses_;                           // By root value, in the forward pass.
  std::map<std::tuple<ValueId, int, bool>, int> first_uses_;  // By weight, module, and whether the use is a matmul.
};

void weigh(const StepAnalysis& analysis, const Rates& rates, ForwardOrder& forward_order) {
  const Graph& graph = analysis.graph();
  std::vector<std::pair<int, int>> spans(graph.values.size(), {INT_MAX, kNowhere});
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const int position = forward_order.position_of[index];
    double bytes = 0;
    for (const auto* values : {&graph.ops[index].inputs, &graph.ops[index].outputs}) {
      for (const ValueId value : *values) {
        if (value == kNoValue) continue;
        bytes += static_cast<double>(graph.values[value].bytes());
        spans[value] = {std::min(spans[value].first, position), std::max(spans[value].second, position)};
      }
    }
    if (analysis.is_view(index)) continue;
    const auto runs = static_cast<double>(analysis.step.parts[analysis.step.places[index].part].runs);
    forward_order.positions[position].seconds +=
        runs * (arithmetic_seconds(analysis, index, rates) + bytes / rates.memory_bytes);
  }
  std::vector<double> changes(forward_order.positions.size() + 1);
  for (size_t value = 0; value < spans.size(); ++value) {
    if (spans[value].second <= spans[value].first) continue;
    const auto runs = analysis.step.parts[analysis.step.places[analysis.provenance[value].maker].part].runs;
    changes[spans[value].first + 1] += static_cast<double>(runs * graph.values[value].bytes());
    changes[spans[value].second + 1] -= static_cast<double>(runs * graph.values[value].bytes());
  }
  double crossing = 0;
  for (size_t position = 0; position < forward_order.positions.size(); ++position) {
    forward_order.positions[position].crossing_bytes = crossing += changes[position];
  }
}

}  // namespace

int ForwardOrder::layers() const { return static_cast<int>(std::ranges::count_if(positions, &Position::layer)); }

void float_to_users(const StepAnalysis& analysis, std::vector<int>& numbers) {
  pull_to_users(analysis, numbers);
  // What is left feeds only outputs, so it goes with what it is made from.
  for (size_t index = 0; index < numbers.size(); ++index) {
    if (numbers[index] != kNowhere) continue;
    numbers[index] = 0;
    for (const ValueId value : analysis.graph().ops[index].inputs) {
      if (value != kNoValue) numbers[index] = std::max(numbers[index], numbers[analysis.provenance[value].maker]);
    }
  }
}

ForwardOrder lay_out(const StepAnalysis& analysis, const Rates& rates) {
  ForwardOrder forward_order = Placer(analysis).run();
  if (!forward_order.positions.empty()) weigh(analysis, rates, forward_order);
  return forward_order;
}

}  // namespace meshwright
