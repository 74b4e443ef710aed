#include "planner/boxing.h"

#include <algorithm>
#include <limits>

namespace meshwright {
namespace {

class Boxer {
 public:
  Boxer(const Decisions& decisions, const CostModel& costs)
      : decisions_(decisions),
        study_(*decisions.study),
        graph_(study_.graph()),
        costs_(costs),
        regathers_(decisions.candidate.zero == 3),
        copies_(graph_.values.size()),
        node_seconds_(study_.ties.nodes.size(), -1) {
    for (int stage = 0; stage < decisions.candidate.stages; ++stage)
      draft_.plan.stages.push_back({decisions.candidate.mesh(stage)});
  }

  Draft run(const std::vector<Phase>& phases, int part) && {
    const Step::Part& segment = study_.step.parts[part];
    std::vector<size_t> order;
    for (size_t index = 0; index < graph_.ops.size(); ++index) {
      if (study_.step.places[index].part == part && !is_weight_view(index)) order.push_back(index);
    }
    std::ranges::stable_sort(order, {}, [&](size_t index) { return phases[index]; });
    std::pair<Phase, bool> pass = {Phase::kPrologue, false};
    for (const size_t index : order) {
      const Op& op = graph_.ops[index];
      const Step::Place& place = study_.step.places[index];
      const User user{decisions_.stages[index], phases[index], study_.classes.has_batch(index)};
      if (const std::pair now = {user.phase, op.backward}; std::exchange(pass, now) != now) drop_gathered_weights();
      if (repeats(user.phase)) draft_.plan.turns = decisions_.candidate.turns;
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
    return study_.step.places[index].slot < 0 && !study_.step.places[index].turn && study_.passes_weight(index) &&
           study_.is_view(index);
  }
  bool is_transient(ValueId value) const {
    return regathers_ && study_.provenance[value].weight && !study_.provenance[value].from_gradient;
  }
  const Buffer& buffer(BufferId id) const { return draft_.plan.buffers[id]; }
  void emit(Draft::Task task) { by_phase_.at(static_cast<size_t>(task.phase)).push_back(std::move(task)); }

  BufferId define(ValueId value, Layout layout, const User& user, const std::optional<Sbp>& turn) {
    return copies_[value].emplace_back(
        draft_.add({graph_.values[value], std::move(layout), draft_.plan.stages[user.stage].mesh, turn}, value));
  }

  void drop_gathered_weights() {
    for (const auto& [value, copy] : std::exchange(transient_, {})) std::erase(copies_[value], copy);
  }

  void add_op(size_t index, const User& user) {
    const int node = study_.ties.node_of[index];
    const std::vector<Signature>& signatures = decisions_.strategy.signatures[node];
    Compute compute =
        compute_of(graph_.ops[index], study_.analysis.rules[index], signatures, draft_.plan.stages[user.stage].mesh);
    compute.loops.turn = study_.step.places[index].turn;
    if (node_seconds_[node] < 0) {
      std::vector<const Signature*> each;
      for (const Signature& signature : signatures) each.push_back(&signature);
      node_seconds_[node] = costs_.compute(study_, index, each);
    }
    compute.seconds = node_seconds_[node];
    for (size_t i = 0; i < compute.op.inputs.size(); ++i) {
      ValueId& value = compute.op.inputs[i];
      if (value != kNoValue) value = obtain(value, decisions_.strategy.layout(node, &Signature::inputs, i), user);
    }
    for (size_t i = 0; i < compute.op.outputs.size(); ++i) {
      const ValueId value = compute.op.outputs[i];
      if (value == kNoValue) continue;
      const bool copied_each_turn = is_weight_view(index) && repeats(user.phase);
      compute.op.outputs[i] = define(value, decisions_.strategy.layout(node, &Signature::outputs, i), user,
                                     copied_each_turn ? Sbp::broadcast() : study_.step.turns[value]);
      if (is_weight_view(index) && is_transient(value)) transient_.emplace_back(value, compute.op.outputs[i]);
    }
    emit({std::move(compute), user.phase});
  }

  // The copy from which `wanted` is cheapest to make, or -1.
  BufferId nearest_copy(ValueId value, const Layout& wanted, const User& user, bool on_this_stage) const {
    const Mesh& mesh = draft_.plan.stages[user.stage].mesh;
    BufferId best = -1;
    double least = std::numeric_limits<double>::infinity();
    for (const BufferId id : copies_[value]) {
      const Buffer& copy = buffer(id);
      const bool here = copy.mesh.first == mesh.first;
      if ((copy.turn && !repeats(user.phase)) || (on_this_stage && !here)) continue;
      if (here && copy.layout == wanted) return id;
      // A send from the stage that made it waits for no other.
      if (!here && copy.mesh.first != buffer(copies_[value].front()).mesh.first) continue;
      double seconds = costs_.conversion(copy.type, copy.turn, copy.layout, wanted).seconds();
      if (!here)
        seconds += costs_.transfer(costs_.bytes(copy.type, wanted, copy.turn), copy.mesh.first, mesh.first).seconds();
      if (seconds >= least) continue;
      least = seconds;
      best = id;
    }
    return best;
  }

  BufferId convert(ValueId value, BufferId source, const Layout& wanted, const User& user) {
    const bool transient = is_transient(value) && user.phase != Phase::kPrologue;
    std::optional<Sbp> turn = buffer(source).turn;
    if (transient && repeats(user.phase) && !turn) turn = Sbp::broadcast();
    return draft_.convert(source, wanted, turn, [&](Boxing boxing) {
      if (study_.provenance[value].weight || !user.has_batch) boxing.lane = Boxing::kWeightLane;
      copies_[value].push_back(boxing.conversions[0].to);
      if (transient) transient_.emplace_back(value, boxing.conversions[0].to);
      emit({std::move(boxing), repeats(user.phase) && !turn ? Phase::kPrologue : user.phase, transient});
    });
  }

  BufferId obtain(ValueId value, const Layout& wanted, const User& user) {
    const int maker = study_.provenance[value].maker;
    if (is_weight_view(maker) && nearest_copy(value, wanted, user, true) < 0) {
      // What must be converted after the view is converted once for all turns.
      const Layout made = decisions_.strategy.layout(study_.ties.node_of[maker], &Signature::outputs, 0);
      const bool once = repeats(user.phase) && !regathers_ && Hops(made, wanted, costs_.mesh()).next();
      add_op(maker, {user.stage, once ? Phase::kPrologue : user.phase, user.has_batch});
    }
    BufferId source = nearest_copy(value, wanted, user, is_weight_view(maker));
    if (const Mesh& mesh = draft_.plan.stages[user.stage].mesh; buffer(source).mesh.first != mesh.first) {
      // It travels in the smaller of its two layouts.
      if (costs_.share(wanted, {}) <= costs_.share(buffer(source).layout, {}))
        source = convert(value, source, wanted, user);
      const Buffer sent = buffer(source);
      const BufferId result = define(value, sent.layout, user, sent.turn);
      emit({Boxing{BoxingKind::kSend, 0, {{source, result}}, Boxing::kFirstSendLane},
            repeats(user.phase) && !sent.turn ? Phase::kPrologue : user.phase});
      source = result;
    }
    return convert(value, source, wanted, user);
  }

  const Decisions& decisions_;
  const Study& study_;
  const Graph& graph_;
  const CostModel& costs_;
  bool regathers_;
  Draft draft_;
  std::array<std::vector<Draft::Task>, kPhases> by_phase_;
  std::vector<std::vector<BufferId>> copies_;  // By value.
  std::vector<std::pair<ValueId, BufferId>> transient_;
  std::vector<double> node_seconds_;
};

Layout reduced(Layout layout) {
  std::ranges::replace_if(layout, &Sbp::is_partial, Sbp::broadcast());
  return layout;
}

}  // namespace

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
