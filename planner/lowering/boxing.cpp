#include "planner/lowering/boxing.h"

#include <algorithm>
#include <limits>

namespace meshwright {
namespace {

Layout reduced(Layout layout) {
  std::ranges::replace_if(layout, &Sbp::is_partial, Sbp::broadcast());
  return layout;
}

class Boxer {
 public:
  Boxer(const Decisions& decisions, const CostModel& costs)
      : decisions_(decisions),
        analysis_(*decisions.analysis),
        graph_(analysis_.graph()),
        costs_{costs, costs.on(decisions.candidate.mesh(decisions.candidate.stages - 1))},
        regathers_(decisions.candidate.zero == 3),
        copies_(graph_.values.size()),
        node_seconds_(analysis_.ties.nodes.size(), {-1, -1}) {
    for (int stage = 0; stage < decisions.candidate.stages; ++stage)
      draft_.plan.stages.push_back({decisions.candidate.mesh(stage)});
  }

  Draft run(const std::vector<Phase>& phases, int part) && {
    const Step::Part& segment = analysis_.step.parts[part];
    std::vector<size_t> order;
    for (size_t index = 0; index < graph_.ops.size(); ++index) {
      if (analysis_.step.places[index].part == part && !is_weight_view(index)) order.push_back(index);
    }
    std::ranges::stable_sort(order, {}, [&](size_t index) { return phases[index]; });
    std::pair<Phase, bool> pass = {Phase::kPrologue, false};
    for (const size_t index : order) {
      const Op& op = graph_.ops[index];
      const Step::Place& place = analysis_.step.places[index];
      const User user{decisions_.stages[index], phases[index], analysis_.classes.has_batch(index)};
      if (const std::pair now = {user.phase, op.backward}; std::exchange(pass, now) != now) drop_gathered_weights();
      if (repeats(user.phase)) draft_.plan.micro_batches = decisions_.candidate.micro_batches;
      if (place.is_input) {
        const GraphInput& input = segment.inputs[draft_.plan.inputs.size()];
        draft_.plan.inputs.push_back(
            {define(op.outputs[0], decisions_.placement(index).layout, user, {}), input.weight, input.kept});
      } else if (place.slot >= 0) {
        const BufferId buffer = obtain(op.inputs[0], decisions_.placement(index).layout, user);
        draft_.plan.outputs.push_back({buffer, segment.outputs[draft_.plan.outputs.size()].weight});
      } else {
        add_op(index, user);
      }
    }
    for (std::vector<Draft::Task>& tasks : by_phase_) std::ranges::move(tasks, std::back_inserter(draft_.tasks));
    return std::move(draft_);
  }

 private:
  struct User {
    int stage;
    Phase phase;
    bool has_batch;
  };

  // It is made when and where it is used, so that the weight's arrival is not awaited any sooner.
  bool is_weight_view(size_t index) const {
    return analysis_.step.places[index].slot < 0 && !analysis_.step.places[index].micro_batch &&
           analysis_.passes_weight(index) && analysis_.is_view(index);
  }
  bool is_transient(ValueId value) const {
    return regathers_ && analysis_.provenance[value].weight && !analysis_.provenance[value].from_gradient;
  }
  size_t width_of(const User& user) const {
    return user.stage < decisions_.candidate.stages - decisions_.candidate.narrow_stages ? 0 : 1;
  }
  const CostModel& costs_for(const User& user) const { return costs_.at(width_of(user)); }
  const Buffer& buffer(BufferId id) const { return draft_.plan.buffers[id]; }
  void emit(Draft::Task task) { by_phase_.at(static_cast<size_t>(task.phase)).push_back(std::move(task)); }

  BufferId define(ValueId value, Layout layout, const User& user, const std::optional<Sbp>& micro_batch) {
    return copies_[value].emplace_back(
        draft_.add({graph_.values[value], std::move(layout), draft_.plan.stages[user.stage].mesh, micro_batch}, value));
  }

  void drop_gathered_weights() {
    for (const auto& [value, copy] : std::exchange(transient_, {})) std::erase(copies_[value], copy);
  }

  void add_op(size_t index, const User& user) {
    const int node = analysis_.ties.node_of[index];
    const std::vector<Signature>& signatures = decisions_.strategy.signatures[node];
    Compute compute =
        compute_of(graph_.ops[index], analysis_.refined.rules[index], signatures, draft_.plan.stages[user.stage].mesh);
    compute.loops.micro_batch = analysis_.step.places[index].micro_batch;
    double& seconds = node_seconds_[node].at(width_of(user));
    if (seconds < 0) {
      std::vector<const Signature*> each;
      for (const Signature& signature : signatures) each.push_back(&signature);
      seconds = costs_for(user).compute(analysis_, index, each);
    }
    compute.seconds = seconds;
    for (size_t i = 0; i < compute.op.inputs.size(); ++i) {
      ValueId& value = compute.op.inputs[i];
      if (value != kNoValue) value = obtain(value, decisions_.strategy.layout(node, &Signature::inputs, i), user);
    }
    for (size_t i = 0; i < compute.op.outputs.size(); ++i) {
      const ValueId value = compute.op.outputs[i];
      if (value == kNoValue) continue;
      const bool copied_each_micro_batch = is_weight_view(index) && repeats(user.phase);
      compute.op.outputs[i] = define(value, decisions_.strategy.layout(node, &Signature::outputs, i), user,
                                     copied_each_micro_batch ? Sbp::broadcast() : analysis_.step.micro_batches[value]);
      if (is_weight_view(index) && is_transient(value)) transient_.emplace_back(value, compute.op.outputs[i]);
    }
    emit({std::move(compute), user.phase});
  }

  // The copy from which `wanted` is cheapest to make, or -1.
  BufferId nearest_copy(ValueId value, const Layout& wanted, const User& user, bool on_this_stage) const {
    const Mesh& mesh = draft_.plan.stages[user.stage].mesh;
    const CostModel& costs = costs_for(user);
    BufferId best = -1;
    double least = std::numeric_limits<double>::infinity();
    for (const BufferId id : copies_[value]) {
      const Buffer& copy = buffer(id);
      const bool here = copy.mesh.first == mesh.first;
      if ((copy.micro_batch && !repeats(user.phase)) || (on_this_stage && !here)) continue;
      if (here && copy.layout == wanted) return id;
      // A send from the stage that made it waits for no other.
      if (!here && copy.mesh.first != buffer(copies_[value].front()).mesh.first) continue;
      double seconds = costs.conversion(copy.type, copy.micro_batch, copy.layout, wanted).seconds();
      if (!here)
        seconds +=
            costs.transfer(costs.bytes(copy.type, wanted, copy.micro_batch), copy.mesh.first, mesh.first).seconds();
      if (seconds >= least) continue;
      least = seconds;
      best = id;
    }
    return best;
  }

  BufferId convert(ValueId value, BufferId source, const Layout& wanted, const User& user) {
    const bool transient = is_transient(value) && user.phase != Phase::kPrologue;
    std::optional<Sbp> micro_batch = buffer(source).micro_batch;
    if (transient && repeats(user.phase) && !micro_batch) micro_batch = Sbp::broadcast();
    return draft_.convert(source, wanted, micro_batch, [&](Boxing boxing) {
      if (analysis_.provenance[value].weight || !user.has_batch) boxing.lane = Boxing::kWeightLane;
      copies_[value].push_back(boxing.conversions[0].to);
      if (transient) transient_.emplace_back(value, boxing.conversions[0].to);
      emit({std::move(boxing), repeats(user.phase) && !micro_batch ? Phase::kPrologue : user.phase, transient});
    });
  }

  BufferId obtain(ValueId value, const Layout& wanted, const User& user) {
    const CostModel& costs = costs_for(user);
    const int maker = analysis_.provenance[value].maker;
    if (is_weight_view(maker) && nearest_copy(value, wanted, user, true) < 0) {
      // What must be converted after the view is converted once for all micro-batches.
      const Layout made = decisions_.strategy.layout(analysis_.ties.node_of[maker], &Signature::outputs, 0);
      const bool once = repeats(user.phase) && !regathers_ && Hops(made, wanted, costs.mesh()).next();
      add_op(maker, {user.stage, once ? Phase::kPrologue : user.phase, user.has_batch});
    }
    BufferId source = nearest_copy(value, wanted, user, is_weight_view(maker));
    if (const Mesh& mesh = draft_.plan.stages[user.stage].mesh; buffer(source).mesh.first != mesh.first) {
      // It travels in the smaller of its two layouts.
      Layout layout = buffer(source).layout;
      if (costs.share(wanted, {}) <= costs.share(layout, {})) layout = wanted;
      // Between stages of unequal size a term has no counterpart.
      if (buffer(source).mesh.axes != mesh.axes) layout = reduced(std::move(layout));
      source = convert(value, source, layout, user);
      const Buffer sent = buffer(source);
      const BufferId result = define(value, sent.layout, user, sent.micro_batch);
      emit({Boxing{BoxingKind::kSend, 0, {{source, result}}, Boxing::kFirstSendLane},
            repeats(user.phase) && !sent.micro_batch ? Phase::kPrologue : user.phase});
      source = result;
    }
    return convert(value, source, wanted, user);
  }

  const Decisions& decisions_;
  const StepAnalysis& analysis_;
  const Graph& graph_;
  std::array<CostModel, 2> costs_;  // For the wide stages and the narrow.
  bool regathers_;
  Draft draft_;
  std::array<std::vector<Draft::Task>, kPhases> by_phase_;
  std::vector<std::vector<BufferId>> copies_;  // By value.
  std::vector<std::pair<ValueId, BufferId>> transient_;
  std::vector<std::array<double, 2>> node_seconds_;
};

}  // namespace

std::string Decisions::name() const {
  Candidate named = candidate;
  for (size_t node = 0; node < strategy.signatures.size(); ++node) {
    const int index = analysis->ties.nodes[node].op;
    for (size_t axis = 0; analysis->flops(index) > 0 && axis < named.roles.size(); ++axis) {
      const Signature& signature = strategy.signatures[node][axis];
      if (routes(analysis->graph().ops[index], signature)) {
        named.roles[axis] = Role::kExpert;
      } else if (signature.splits() && analysis->refined.rules[index]->factors[signature.loop.dim].positions &&
                 named.roles[axis] == Role::kData) {
        named.roles[axis] = Role::kContext;
      }
    }
  }
  std::string text = named.name();
  if (candidate.stages > 1 && candidate.micro_batches > 1)
    text += concat(", ", name_of(schedule), candidate.laps > 1 ? concat(" in ", candidate.laps, " laps") : "");
  return memory.offloads() ? text + ", offloading" : text;
}

Draft insert_boxing(const Decisions& decisions, const std::vector<Phase>& phases, int part, const CostModel& costs) {
  return Boxer(decisions, costs).run(phases, part);
}

Draft draft_moves(const std::vector<Move>& moves, int ranks) {
  Draft draft;
  draft.plan.stages = {{Mesh{{ranks}}}};
  auto emit = [&](Boxing boxing) { draft.tasks.push_back({std::move(boxing)}); };
  for (const Move& move : moves) {
    BufferId buffer = draft.add({move.type, move.from.layout, move.from.mesh});
    draft.plan.inputs.push_back({buffer, move.weight, false});
    if (move.from.mesh != move.to.mesh) {
      const BufferId source = draft.convert(buffer, reduced(move.from.layout), {}, emit);
      buffer = draft.add({move.type, reduced(move.to.layout), move.to.mesh});
      emit({BoxingKind::kSend, 0, {{source, buffer}}});
    }
    draft.plan.outputs.push_back({draft.convert(buffer, move.to.layout, {}, emit), move.weight});
  }
  return draft;
}

}  // namespace meshwright
