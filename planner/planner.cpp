#include "planner/planner.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/ops.h"
#include "planner/details.h"
#include "planner/order.h"
#include "planner/page.h"
#include "planner/rewrite.h"
#include "planner/send_order.h"
#include "planner/shortage.h"
#include "planner/summary.h"
#include "planner/verify.h"

namespace meshwright {
namespace {

// Steps whose work differs by less than this factor share a mesh, so that changing shapes do not move the weights.
constexpr double kSimilarWork = 4;
// Each choice may bring in ops whose scratch memory is yet to be measured.
constexpr int kMostChoices = 3;

struct Character {
  double work_seconds = 0;
  int weighty_segments = 0;  // Those with weights or work.
  bool updates = false;
  bool trains = false;  // It has a forward pass, a backward pass, and an update.
};

Character character_of(const std::vector<StepSegment>& segments, const Rates& rates) {
  Character character;
  bool forward = false;
  bool backward = false;
  bool updates = false;
  bool past_backward = false;
  for (const StepSegment& segment : segments) {
    const double work_before = character.work_seconds;
    for (const Op& op : segment.graph->ops) {
      if (op.inputs.size() < 2) continue;  // Work takes two operands, and a rule takes time to find.
      const std::optional<Rule> rule = find_rule(*segment.graph, op);
      if (!rule || rule->flops == 0) continue;
      character.work_seconds +=
          static_cast<double>(segment.runs) * static_cast<double>(rule->flops) / rates.matmul_flops;
      (op.backward ? backward : forward) = true;
    }
    if (character.work_seconds > work_before || std::ranges::any_of(segment.graph->inputs, &GraphInput::weight)) {
      ++character.weighty_segments;
    }
    // A weight that the segment only initialises is made before its backward pass.
    std::vector<bool> late(segment.graph->values.size());
    for (const Op& op : segment.graph->ops) {
      past_backward = past_backward || op.backward;
      for (const ValueId value : op.outputs) {
        if (value != kNoValue) late[value] = past_backward;
      }
    }
    updates = updates || std::ranges::any_of(segment.graph->outputs,
                                             [&](auto& output) { return output.weight && late[output.value]; });
  }
  character.updates = updates;
  character.trains = forward && backward && updates;
  return character;
}

void hold_in_place(Step& step, const Candidate& candidate) {
  for (Step::Slot& slot : step.slots) {
    slot.keeps_stage = slot.now.mesh.axes == candidate.axes;
    slot.fixed = slot.keeps_stage && (slot.weight || !slot.written);
  }
}

// A plan still serves if the weights lie as it wants them. Moving the rest costs less than a search.
bool serves(const Planned& planned, const Graph& graph, const std::vector<Placement>& placements) {
  const bool has_weights = std::ranges::any_of(graph.inputs, &GraphInput::weight);
  for (size_t index = 0; index < placements.size(); ++index) {
    const bool matters = placements[index].resident() && (graph.inputs[index].weight || !has_weights);
    if (matters && placements[index] != planned.segment.inputs[index]) return false;
  }
  return true;
}

}  // namespace

const std::string& reported_name(const Op& op) {
  return op.name == ops::kProbe ? op.arg<std::string>(op.args.size() - 1) : op.name;
}

Planner::Planner(const Hardware& hardware, const Pins& pins, Gauge gauge)
    : hardware_(hardware), pins_(pins), gauge_(std::move(gauge)) {
  hardware_.memory_bytes = std::min(hardware.memory_bytes, pins.memory_limit.value_or(INT64_MAX));
}

std::vector<int64_t> Planner::spare_bytes(const Planned& planned) const {
  const SegmentPlan& segment = planned.segment;
  std::vector<int64_t> spare;
  for (size_t stage = 0; stage < segment.footprints.size(); ++stage) {
    const int64_t bytes = tolerates_shortage_ ? INT64_MAX : hardware_.memory_bytes - segment.footprints[stage].own;
    spare.insert(spare.end(), segment.plan.stages[stage].mesh.ranks(), bytes);
  }
  return spare;
}

void Planner::add_segment(int64_t segment, const Graph& graph) {
  segments_[segment].graph = order_epilogue(rewrite(graph));
}

const Planned& Planner::plan(int64_t segment, const std::vector<Placement>& placements,
                             const std::vector<int64_t>& held_bytes) {
  Segment& known = segments_.at(segment);
  require(placements.size() == known.graph.inputs.size(), "the graph has ", known.graph.inputs.size(), " inputs, but ",
          placements.size(), " placements were given");
  auto has_room = [&](int id) {
    return held_bytes.empty() || std::ranges::equal(held_bytes, spare_bytes(plans_[id]), std::less_equal());
  };
  if (!known.step_plans.empty() && has_room(known.step_plans.back())) return plans_[known.step_plans.back()];
  for (const int id : known.plans) {
    if (serves(plans_[id], known.graph, placements) && has_room(id)) return plans_[id];
  }
  return plans_[known.plans.emplace_back(plan_together({{&known.graph, 1, placements}}, {}, held_bytes, false))];
}

const Planned* Planner::plan_step(const StepTrace& trace) {
  std::vector<StepSegment> segments;
  std::map<int64_t, int64_t> positions;
  for (const StepTrace::Entry& entry : trace.segments) {
    const Graph& graph = segments_.at(entry.segment).graph;
    std::vector<Placement> placements = plans_.at(entry.plan).segment.inputs;
    for (size_t index = 0; index < placements.size(); ++index) {
      if (graph.inputs.at(index).source == GraphInput::Source::kUpload) placements[index] = {};
    }
    positions[entry.segment] = std::ssize(segments);
    segments.push_back({&graph, entry.runs, std::move(placements)});
  }
  std::vector<StepTrace::Link> links = trace.links;
  for (auto& [from, to] : links) {
    from.segment = positions.at(from.segment);
    to.segment = positions.at(to.segment);
  }
  const int first = plan_together(segments, links, trace.held_bytes, true);
  for (int part = 0; first >= 0 && part < std::ssize(segments); ++part)
    segments_.at(trace.segments[part].segment).step_plans.push_back(first + part);
  return first < 0 ? nullptr : &plans_[first];
}

// The mesh that holds most of the weights, or without weights most of the inputs.
std::optional<Planner::Settlement> Planner::settlement_for(const Step& step, bool has_work) const {
  const bool by_weights =
      std::ranges::any_of(step.slots, [](const Step::Slot& slot) { return slot.weight && slot.read; });
  std::map<std::vector<int>, int64_t> bytes;
  for (const Step::Slot& slot : step.slots) {
    const bool counts = by_weights ? slot.weight : slot.now.resident();
    if (counts) bytes[slot.now.mesh.axes] += step.graph.values[step.graph.ops[slot.first_port].outputs[0]].bytes();
  }
  const auto most = std::ranges::max_element(bytes, {}, [](const auto& entry) { return entry.second; });
  std::vector<int> axes = most == bytes.end() ? std::vector<int>() : most->first;
  if (const auto known = settlements_.find(axes); known != settlements_.end()) return known->second;
  if (has_work) return std::nullopt;
  // Without work there is nothing to choose a mesh by.
  if (axes.empty()) axes = latest_ ? latest_->axes : std::vector{hardware_.ranks()};
  return Settlement{{axes, std::vector(axes.size(), Role::kMixed), hardware_.ranks() / Mesh{axes}.ranks()}};
}

// Measuring takes about as long as running each kind of op once, which is worth it only near a limit.
Choice Planner::choose_and_gauge(Space& space, const Precedent* precedent, const Conditions& conditions,
                                 Stopwatch& watch) {
  for (int round = 1;; ++round) {
    Choice choice =
        precedent != nullptr ? precedent->follow(space, conditions, watch) : choose(space, conditions, watch);
    if (!gauge_ || (!pins_.memory_limit && choice.plan.peak_bytes < hardware_.memory_bytes / 2)) return choice;
    bool learnt = false;
    for (const SegmentPlan& segment : choice.plan.segments)
      learnt = scratch_.learn(segment.plan, gauge_, hardware_.memory_bytes) || learnt;
    if (learnt) choice.plan = lower(choice.decisions, conditions).value();
    watch.lap(Stopwatch::kLowering);
    if (!learnt || choice.plan.peak_bytes <= conditions.usable_bytes() || round == kMostChoices) return choice;
  }
}

// Returns the first segment's plan, which the others' follow. -1 if a repeating step is best left as it is.
int Planner::plan_together(const std::vector<StepSegment>& segments, const std::vector<StepTrace::Link>& links,
                           const std::vector<int64_t>& held_bytes, bool repeats) {
  Stopwatch watch;
  const Character character = character_of(segments, hardware_.per_second);
  Step step = join_segments(segments, links);
  std::optional<Settlement> settlement = settlement_for(step, character.work_seconds > 0);
  const bool was_settled = settlement.has_value();
  if (settlement && character.trains) {
    const double ratio = character.work_seconds / settlement->trained_seconds;
    // The last of a loop of backward passes knows less than it seems to: the others use the weights too.
    if (repeats ? ratio > kSimilarWork || ratio < 1 / kSimilarWork : !settlement->saw_gradients) settlement.reset();
  }
  // A question about the inputs, such as whether a mask is all ones, is a segment too, but has nothing to agree on.
  if (repeats && settlement && character.weighty_segments <= 1) return -1;
  for (const Module& module : step.graph.modules) {
    if (module.stage < 0 || character.work_seconds == 0) continue;
    if (std::exchange(module_stages_.try_emplace(module.path, -1).first->second, module.stage) != module.stage)
      settlement.reset();
  }
  const bool reconsiders = was_settled && !settlement && !pins_.random_plan;
  if (pins_.random_plan) settlement.reset();
  if (settlement) hold_in_place(step, settlement->candidate);

  const bool has_weights = std::ranges::any_of(step.slots, &Step::Slot::weight);
  const Conditions conditions{hardware_, pins_, held_bytes, &scratch_};
  const std::optional<Candidate> settled = settlement ? std::optional(settlement->candidate) : std::nullopt;
  std::optional<Space> searched(std::in_place, std::move(step), hardware_, pins_, settled);
  // Weights that are yet to be placed get a search, as a module's pins may have changed since the precedent's.
  const bool may_follow = !reconsiders && (settled || !has_weights || pins_.random_plan);
  const Precedent* precedent = may_follow ? precedents_.find(*searched, settled, conditions) : nullptr;
  watch.lap(Stopwatch::kAnalysis);
  Choice choice = choose_and_gauge(*searched, precedent, conditions, watch);
  auto fits = [&] { return choice.plan.peak_bytes <= conditions.usable_bytes(); };
  if (!fits() && std::exchange(precedent, nullptr) != nullptr)
    choice = choose_and_gauge(*searched, nullptr, conditions, watch);
  if (!fits() && repeats) return -1;
  if (!fits() && settlement) {  // The weights will have to move.
    settlement.reset();
    choice = choose_and_gauge(searched.emplace(join_segments(segments, links), hardware_, pins_, std::nullopt), nullptr,
                              conditions, watch);
  }
  if (!fits()) {
    const std::string text = explain_shortage(choice, join_segments(segments, links), conditions, character.updates);
    if (!tolerates_shortage_) throw Shortage(text);
    choice.notices.push_back(text);
  }
  const Space& space = *searched;
  for (SegmentPlan& segment : choice.plan.segments) {
    order_sends(segment.plan);
    verify(segment.plan);
  }
  watch.lap(Stopwatch::kVerification);
  if (precedent == nullptr) precedents_.add(space, choice.decisions);
  // The layout of a later training step is explained by the search that chose its mesh.
  const bool inherits = settlement && character.trains;
  std::vector<std::string> runners_up = inherits ? settlement->runners_up : describe_runners_up(choice, hardware_);
  std::erase_if(runners_up, [&](const std::string& line) { return line.starts_with(choice.decisions.name() + ':'); });
  const std::string effort = inherits ? settlement->effort : describe_effort(watch);
  if (!settlement && has_weights) {
    latest_ = choice.decisions.candidate;
    latest_->turns = 1;
    settlements_[latest_->axes] = {*latest_, character.trains ? character.work_seconds : 0, runners_up, effort,
                                   space.has_backward()};
  }

  const std::string summary = space.has_work() ? summarise(choice, hardware_, runners_up, effort) : "";
  const Study& whole = space.whole().study;
  std::vector<int> ids(segments.size());
  std::iota(ids.begin(), ids.end(), plans_made_);
  for (size_t part = 0; part < segments.size(); ++part) {
    Planned& planned = add(std::move(choice.plan.segments[part]));
    planned.has_work = space.has_work();
    planned.ops = static_cast<int>(segments[part].graph->ops.size());
    planned.modules = whole.graph().modules;
    planned.step = ids;
    planned.summary = summary;
  }
  for (size_t op = 0; op < whole.graph().ops.size() && hardware_.ranks() > 1; ++op) {
    if (!whole.analysis.rules[op])
      ++plans_[ids[whole.step.places[op].part]].unsplit_ops[reported_name(whole.graph().ops[op])];
  }
  Planned& first = plans_[ids[0]];
  first.effort = watch;
  first.searched = precedent == nullptr;
  first.notices = std::move(choice.notices);
  return first.id;
}

const Planned& Planner::plan_moves(const std::vector<Move>& moves) {
  SegmentPlan segment = lower_moves(moves, hardware_.ranks(), pins_.has_collectives);
  verify(segment.plan);
  Planned& planned = add(std::move(segment));
  planned.is_move = true;
  return planned;
}

Planned& Planner::add(SegmentPlan segment) {
  const int id = plans_made_++;
  return plans_[id] = {id, std::move(segment)};
}

std::vector<int> Planner::forget(const std::vector<int64_t>& segments, std::vector<int> moves) {
  std::vector<int> gone = std::move(moves);
  for (const int64_t id : segments) {
    for (const auto plans : {&Segment::plans, &Segment::step_plans})
      std::ranges::copy(segments_.at(id).*plans, std::back_inserter(gone));
    segments_.erase(id);
  }
  for (const int id : gone) plans_.erase(id);
  return gone;
}

std::string Planner::summary(int plan) const { return plans_.at(plan).summary; }

std::string Planner::details(int plan) const {
  const std::vector<int>& step = plans_.at(plan).step;
  std::vector<std::string> texts;
  for (const int id : step) {
    if (!plans_.contains(id)) continue;
    if (step.size() > 1) texts.push_back(concat("Segment ", id - step[0] + 1, " of ", step.size()));
    texts.push_back(describe_by_module(plans_.at(id).segment, plans_.at(id).modules));
  }
  return join(texts, "\n");
}

std::string Planner::page(int plan) const {
  std::vector<const SegmentPlan*> segments;
  for (const int id : plans_.at(plan).step) {
    if (plans_.contains(id)) segments.push_back(&plans_.at(id).segment);
  }
  return draw_page(summary(plan), segments, plans_.at(plan).modules, hardware_);
}

}  // namespace meshwright
