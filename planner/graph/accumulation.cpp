#include "planner/graph/accumulation.h"

#include <algorithm>
#include <map>
#include "ops/layouts.h"
#include "ops/micro_batches.h"
#include "ops/pointwise.h"

namespace meshwright {
namespace {

class Chainer {
 public:
  // Without a stretch, any op may enter.
  explicit Chainer(const StepAnalysis& analysis, const std::vector<bool>* stretch = nullptr)
      : analysis_(analysis),
        stretch_(stretch),
        graph_(analysis.graph()),
        signatures_(graph_.ops.size()),
        states_(graph_.values.size()),
        waits_for_(graph_.values.size(), -1) {}

  Chained run() && {
    Chained result;
    double all = 0;
    double left_out = 0;
    for (size_t index = 0; index < graph_.ops.size(); ++index) {
      const int obstacle = place(index);
      if (!analysis_.classes.has_batch(index) || analysis_.flops(index) == 0 || !may_enter(index)) continue;
      all += static_cast<double>(analysis_.flops(index));
      if (signatures_[index]) {
        result.rows = std::max(result.rows, signatures_[index]->loop.extent);
        continue;
      }
      if (left_out == 0) result.obstacle = describe(graph_.ops[obstacle < 0 ? index : obstacle]);
      left_out += static_cast<double>(analysis_.flops(index));
    }
    if (all == 0) result.obstacle = "it has no batch of more than one row";
    if (left_out == all || (stretch_ != nullptr && left_out > 0)) return result;
    result.left_out_share = left_out / all;
    draw_in_feeders();
    result.step = rebuild();
    return result;
  }

 private:
  std::string describe(const Op& op) const {
    const bool named = op.module >= 0 && !graph_.modules[op.module].path.empty();
    return concat(op.name.family(), named ? concat(" in '", graph_.modules[op.module].path, "'") : "",
                  " needs the whole batch before the rest can go on, as BatchNorm's statistics do");
  }

  bool may_enter(size_t index) const { return stretch_ == nullptr || (*stretch_)[index]; }
  bool divides_rows(size_t index, const Sbp& loop) const {
    const FactorKind kind = analysis_.classes.kind(index, loop);
    return stretch_ == nullptr ? kind == FactorKind::kBatch : kind != FactorKind::kWeight;
  }

  bool fits(size_t index, const Signature& signature) const {
    const Op& op = graph_.ops[index];
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      if (op.inputs[i] == kNoValue) continue;
      const std::optional<Sbp>& state = states_[op.inputs[i]];
      // A micro-batch that is idle would drop its term of an addend.
      if (state && (*state != signature.inputs[i] || (state->is_partial() && signature.splits()))) return false;
      if (!state && signature.inputs[i].is_partial() && !signature.splits()) return false;
    }
    return true;
  }

  // Terms are accumulated as soon as they are made, unless that would only make more or narrower accumulators.
  bool may_pass_terms(size_t index) const {
    const Op& op = graph_.ops[index];
    if (analysis_.is_view(index) || ops::is<ops::Cast>(op)) return true;
    auto module_of = [&](ValueId value) { return graph_.ops[analysis_.provenance[value].maker].module; };
    return ops::is<ops::Add>(op) && op.inputs.size() == 2 && module_of(op.inputs[0]) == module_of(op.inputs[1]);
  }

  template <class Wanted>
  bool enter(size_t index, Wanted wanted) {
    if (!may_enter(index)) return false;
    std::vector<Signature> signatures = signatures_of(graph_, analysis_.refined, index, 1);
    if (stretch_ != nullptr)
      std::ranges::stable_sort(signatures, std::greater(), [](const Signature& each) { return each.loop.extent; });
    for (Signature& signature : signatures) {
      const bool serves = signature.splits() ? divides_rows(index, signature.loop)
                                             : signature.outputs.at(0).is_partial() && may_pass_terms(index);
      if (!serves || !fits(index, signature) || !wanted(signature)) continue;
      const Op& op = graph_.ops[index];
      for (size_t i = 0; i < op.outputs.size(); ++i) {
        if (op.outputs[i] != kNoValue) states_[op.outputs[i]] = signature.outputs[i];
      }
      signatures_[index] = std::move(signature);
      return true;
    }
    return false;
  }

  // Returns the op for which this one must wait until all micro-batches have ended, or -1.
  int place(size_t index) {
    const Op& op = graph_.ops[index];
    if (analysis_.step.places[index].slot >= 0 || op.outputs.empty()) return -1;
    int obstacle = -1;
    bool fed_by_micro_batches = false;
    for (const ValueId value : op.inputs) {
      if (value == kNoValue) continue;
      obstacle = std::max(obstacle, waits_for_[value]);
      fed_by_micro_batches = fed_by_micro_batches || states_[value];
    }
    if (obstacle < 0 && (fed_by_micro_batches || analysis_.flops(index) > 0)) {
      if (enter(index, [](const Signature&) { return true; })) return -1;
      if (fed_by_micro_batches) obstacle = static_cast<int>(index);
    }
    for (const ValueId value : op.outputs) {
      if (value != kNoValue) waits_for_[value] = obstacle;
    }
    return obstacle;
  }

  // What leads up to the micro-batches, such as an embedding or a mask, joins them if all that uses it wants only a
  // slice.
  void draw_in_feeders() {
    std::vector<std::vector<std::optional<Sbp>>> wanted(graph_.values.size());
    for (size_t index = graph_.ops.size(); index-- > 0;) {
      const Op& op = graph_.ops[index];
      auto suits_users = [&](const Signature& signature) {
        for (size_t i = 0; i < op.outputs.size(); ++i) {
          if (op.outputs[i] == kNoValue) continue;
          const auto& states = wanted[op.outputs[i]];
          if (!signature.outputs[i].is_split() ||
              std::ranges::count(states, signature.outputs[i]) != std::ssize(states))
            return false;
        }
        return true;
      };
      auto is_late = [&](ValueId value) { return value != kNoValue && waits_for_[value] >= 0; };
      const bool free =
          !signatures_[index] && analysis_.step.places[index].slot < 0 && std::ranges::none_of(op.outputs, is_late);
      if (free && analysis_.classes.has_batch(index)) enter(index, suits_users);
      for (size_t i = 0; i < op.inputs.size(); ++i) {
        if (op.inputs[i] == kNoValue) continue;
        wanted[op.inputs[i]].push_back(signatures_[index] ? std::optional(signatures_[index]->inputs[i])
                                                          : std::nullopt);
      }
    }
  }

  Step rebuild() const {
    Step step = analysis_.step;
    step.graph.ops.clear();
    step.places.clear();
    step.micro_batches = states_;
    auto cross = [&](size_t beside, ValueId value, const std::optional<Sbp>& state) {
      const Op& model = graph_.ops[beside];
      const ValueId result = step.graph.add_value(graph_.values[value]);
      step.micro_batches.push_back(state);
      Op op{state ? ops::EnterMicroBatch::kName : ops::LeaveMicroBatch::kName,
            {TensorArg{}},
            {value},
            {result},
            -1,
            model.origin,
            model.module,
            model.backward};
      if (!state) op.args.emplace_back(states_[value]->reduction == Reduction::kSum);
      step.graph.ops.push_back(std::move(op));
      step.places.push_back({analysis_.step.places[beside].part, -1, false, Sbp::broadcast()});
      return result;
    };
    std::vector<bool> leaves(graph_.values.size());
    for (size_t index = 0; index < graph_.ops.size(); ++index) {
      for (const ValueId value : graph_.ops[index].inputs) {
        if (value != kNoValue && states_[value] && !signatures_[index]) leaves[value] = true;
      }
    }

    std::map<std::pair<ValueId, Sbp>, ValueId> entered;
    std::vector<ValueId> left(graph_.values.size(), kNoValue);
    for (size_t index = 0; index < graph_.ops.size(); ++index) {
      Op op = graph_.ops[index];
      const std::optional<Signature>& signature = signatures_[index];
      for (size_t i = 0; i < op.inputs.size(); ++i) {
        ValueId& value = op.inputs[i];
        if (value == kNoValue) continue;
        if (!signature && states_[value]) {
          value = left[value];
        } else if (signature && !states_[value] && !signature->inputs[i].is_broadcast()) {
          const auto [entry, added] = entered.try_emplace({value, signature->inputs[i]});
          if (added) entry->second = cross(index, value, signature->inputs[i]);
          value = entry->second;
        }
      }
      Step::Place place = analysis_.step.places[index];
      if (signature) place.micro_batch = signature->loop;
      if (place.slot >= 0 && analysis_.step.slots[place.slot].first_port == static_cast<int>(index)) {
        step.slots[place.slot].first_port = static_cast<int>(step.graph.ops.size());
      }
      step.graph.ops.push_back(std::move(op));
      step.places.push_back(place);
      for (const ValueId value : graph_.ops[index].outputs) {
        if (value != kNoValue && leaves[value]) left[value] = cross(index, value, std::nullopt);
      }
    }
    return step;
  }

  const StepAnalysis& analysis_;
  const std::vector<bool>* stretch_;
  const Graph& graph_;
  std::vector<std::optional<Signature>> signatures_;  // By op, on the axis of time.
  std::vector<std::optional<Sbp>> states_;            // By value.
  std::vector<int> waits_for_;                        // By value: an op that needs all micro-batches.
};

}  // namespace

Chained chain_micro_batches(const StepAnalysis& analysis) { return Chainer(analysis).run(); }

Chained chain_chunks(const StepAnalysis& analysis, const std::vector<bool>& stretch) {
  return Chainer(analysis, &stretch).run();
}

}  // namespace meshwright
