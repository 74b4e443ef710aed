#include "planner/planner.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include <iomanip>
#include "ir/graph_text.h"
#include "ops/sources.h"
#include "planner/explain/details.h"
#include "planner/explain/page.h"
#include "planner/explain/shortage.h"
#include "planner/explain/summary.h"
#include "planner/verify/verify.h"

namespace meshwright {
namespace {

// After the rates have been corrected, a step gets a new plan only if that takes at most this part of its time.
constexpr double kWorthNewPlan = 0.85;

// A plan still serves if the weights lie as it wants them. Moving the rest costs less than a search.
bool serves(const Planned& planned, const Graph& graph, const std::vector<Placement>& placements) {
  const bool has_weights = std::ranges::any_of(graph.inputs, &GraphInput::weight);
  for (size_t index = 0; index < placements.size(); ++index) {
    const bool matters = placements[index].resident() && (graph.inputs[index].weight || !has_weights);
    if (matters && placements[index] != planned.segment.inputs[index]) return false;
  }
  return true;
}

// A move has a plan for each size. So a family first gets a few plans that take all inputs as they lie.
bool serves_family(const Planned& planned, const Graph& graph, const std::vector<Placement>& placements,
                   int64_t plans) {
  constexpr int64_t kMostVariants = 2;
  const std::vector<Placement> given = outline_of(placements);
  const std::vector<Placement> wanted = outline_of(planned.segment.inputs);
  for (size_t index = 0; index < given.size(); ++index) {
    const bool matters = graph.inputs[index].weight || plans < kMostVariants;
    if (matters && given[index].resident() && given[index] != wanted[index]) return false;
  }
  return true;
}

}  // namespace

Planner::Planner(const Hardware& hardware, const Pins& pins, MeasureScratch measure_scratch)
    : hardware_(hardware), pins_(pins), measure_scratch_(std::move(measure_scratch)), meshes_(hardware.ranks()) {
  hardware_.memory_bytes = std::min(hardware.memory_bytes, pins.memory_limit.value_or(INT64_MAX));
}

void Planner::correct(const Hardware& corrected) {
  hardware_.per_second = corrected.per_second;
  hardware_.within_node = corrected.within_node;
  hardware_.between_nodes = corrected.between_nodes;
  is_corrected_ = true;
}

std::vector<int64_t> Planner::spare_bytes(const Planned& planned) const {
  const SegmentPlan& segment = planned.segment;
  std::vector<int64_t> spare;
  for (size_t stage = 0; stage < segment.footprints.size(); ++stage) {
    int64_t bytes = hardware_.memory_bytes - segment.footprints[stage].own;
    if (tolerates_shortage_ || (pins_.may_offload() && bytes >= 0)) bytes = INT64_MAX;
    spare.insert(spare.end(), segment.plan.stages[stage].mesh.ranks(), bytes);
  }
  return spare;
}

void Planner::add_segment(int64_t segment, const Graph& graph, Sizing sizing) {
  if (!sizing.formulas.empty()) segments_[segment].family = {graph, std::move(sizing)};
  const PassObserver observe = dumping_to(concat("segment-", segment));
  if (observe) observe("recorded", to_text(graph));
  run_graph_passes(segments_[segment].graph = graph, observe);
}

PassObserver Planner::dumping_to(std::string folder) const {
  if (!dump_) return {};
  return [this, folder = std::move(folder), count = 0](std::string_view pass, std::string text) mutable {
    dump_(folder, concat(std::setfill('0'), std::setw(2), count++, '-', pass, ".txt"), std::move(text));
  };
}

const Planned& Planner::plan(int64_t segment, const std::vector<Placement>& placements,
                             const std::vector<int64_t>& held_bytes, const Ints& sizes) {
  Segment& known = segments_.at(segment);
  require(placements.size() == known.graph.inputs.size(), "the graph has ", known.graph.inputs.size(), " inputs, but ",
          placements.size(), " placements were given");
  auto has_room = [&](int id) {
    return held_bytes.empty() || std::ranges::equal(held_bytes, spare_bytes(plans_[id]), std::less_equal());
  };
  if (!known.step_plans.empty() && has_room(known.step_plans.back())) return plans_[known.step_plans.back()];
  auto covers = [&](int id) { return plans_[id].sizing.placements.covers(sizes); };
  const int64_t covering = std::ranges::count_if(known.plans, covers);
  for (const int id : known.plans) {
    const bool suits = known.family ? serves_family(plans_[id], known.graph, placements, covering)
                                    : serves(plans_[id], known.graph, placements);
    if (suits && covers(id) && has_room(id)) return plans_[id];
  }
  const SegmentFamily* family = known.family ? &*known.family : nullptr;
  if (family != nullptr) {
    std::optional<Graph> member = family->member(sizes);
    if (!member) fail("a segment cannot have the sizes ", join(sizes, ", "));
    known.graph = std::move(*member);
  }
  return plans_[known.plans.emplace_back(
      plan_together({{&known.graph, 1, placements}}, {}, held_bytes, false, family, sizes))];
}

const Planned* Planner::plan_step(const StepTrace& trace) {
  std::vector<StepSegment> segments;
  std::map<int64_t, int64_t> positions;
  for (const StepTrace::Entry& entry : trace.segments) {
    if (segments_.at(entry.segment).family) return nullptr;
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

// Returns the first segment's plan, which the others' follow. -1 if a repeating step is best left as it is.
int Planner::plan_together(const std::vector<StepSegment>& segments, const std::vector<StepTrace::Link>& links,
                           const std::vector<int64_t>& held_bytes, bool repeats, const SegmentFamily* family,
                           const Ints& sizes) {
  Stopwatch watch;
  const StepProfile profile = profile_of(segments, first_rates_);
  Step step = join_segments(segments, links);
  const bool is_corrected = repeats && std::exchange(is_corrected_, false);
  MeshPolicy::Verdict verdict = meshes_.judge(step, profile, repeats && !is_corrected);
  if (verdict.needs_no_plan) return -1;
  if (pins_.random_plan) verdict = {};

  const bool has_weights = std::ranges::any_of(step.slots, &Step::Slot::weight);
  const Conditions conditions{hardware_, pins_, held_bytes, &scratch_};
  StepQuestion question{segments, links, conditions,
                        verdict.kept ? std::optional(verdict.kept->candidate) : std::nullopt, !repeats};
  // Weights that are yet to be placed get a search, as a module's pins may have changed since the cached strategy's.
  if (!verdict.reconsiders && (verdict.kept || !has_weights || pins_.random_plan))
    question.find_cached = [&](const Space& space) { return strategies_.find(space, question.mesh, conditions); };
  if (measure_scratch_)
    question.measure_scratch = [&](const Plan& plan) {
      return scratch_.learn(plan, measure_scratch_, hardware_.memory_bytes);
    };
  std::optional<double> present_seconds;
  if (is_corrected && verdict.kept) {
    present_seconds = plan_one_step(step, question, watch).choice.plan.time.total();
    question.mesh.reset();
    question.find_cached = nullptr;
  }
  StepAnswer answer = plan_one_step(std::move(step), question, watch);
  Choice& choice = answer.choice;
  if (!answer.fits && repeats) return -1;
  if (present_seconds) {
    if (choice.plan.seconds() > kWorthNewPlan * *present_seconds) return -1;
    choice.notices.push_back(concat("with the corrected rates the step gets a new plan, ", choice.decisions.name(),
                                    ". It is forecast to take ", spell_seconds(choice.plan.time.total()),
                                    " instead of ", spell_seconds(*present_seconds), '.'));
  }
  if (!answer.fits) {
    const std::string text = explain_shortage(choice, join_segments(segments, links), conditions, profile.updates);
    if (!tolerates_shortage_) throw Shortage(text);
    choice.notices.push_back(text);
  }
  std::optional<RangedPlan> ranged =
      family != nullptr ? plan_for_range(*family, sizes, answer, question, watch) : std::nullopt;
  if (ranged) {
    choice.plan.peak_bytes = ranged->segment.peak_bytes();
    choice.plan.segments[0] = std::move(ranged->segment);
  }
  const PassObserver observe = dumping_to(concat("plan-", plans_made_));
  if (observe) lower(choice.decisions, {hardware_, pins_, held_bytes, &scratch_, ranged.has_value()}, observe);
  for (SegmentPlan& segment : choice.plan.segments) run_final_passes(segment.plan, observe);
  watch.lap(Stopwatch::kVerification);
  if (answer.searched) strategies_.add(*answer.space, choice.decisions);

  // The layout of a later training step is explained by the search that chose its mesh.
  const bool inherits = answer.keeps_mesh && profile.trains;
  std::vector<std::string> runners_up =
      inherits ? verdict.kept.value().runners_up : describe_runners_up(choice, hardware_);
  std::erase_if(runners_up, [&](const std::string& line) { return line.starts_with(choice.decisions.name() + ':'); });
  const std::string effort = inherits ? verdict.kept.value().effort : describe_effort(watch);
  if (!answer.keeps_mesh && has_weights) {
    meshes_.keep({choice.decisions.candidate, profile.trains ? profile.work_seconds : 0, runners_up, effort,
                  answer.space->has_backward(), profile.work_seconds});
  }
  const int first = add_step(segments, answer,
                             answer.space->has_work()
                                 ? summarise(choice, hardware_, runners_up, effort,
                                             ranged ? ranged->sizing.describe(sizes) : "", repeats || profile.trains)
                                 : "",
                             watch);
  plans_[first].sizing = ranged ? std::move(ranged->sizing) : PlanSizing::only_for(sizes);
  return first;
}

int Planner::add_step(const std::vector<StepSegment>& segments, StepAnswer& answer, const std::string& summary,
                      const Stopwatch& watch) {
  const StepAnalysis& whole = answer.space->whole().analysis;
  std::vector<int> ids(segments.size());
  std::iota(ids.begin(), ids.end(), plans_made_);
  for (size_t part = 0; part < segments.size(); ++part) {
    Planned& planned = add(std::move(answer.choice.plan.segments[part]));
    planned.has_work = answer.space->has_work();
    planned.ops = static_cast<int>(segments[part].graph->ops.size());
    planned.modules = whole.graph().modules;
    planned.step = ids;
    planned.summary = summary;
    planned.alone = answer.choice.decisions.candidate.alone;
  }
  for (size_t op = 0; op < whole.graph().ops.size() && hardware_.ranks() > 1; ++op) {
    if (!whole.refined.rules[op])
      ++plans_[ids[whole.step.places[op].part]].unsplit_ops[ops::reported_name(whole.graph().ops[op]).text()];
  }
  Planned& first = plans_[ids[0]];
  first.effort = watch;
  first.searched = answer.searched;
  first.notices = std::move(answer.choice.notices);
  return first.id;
}

const Planned& Planner::plan_moves(const std::vector<Move>& moves) {
  SegmentPlan segment = lower_moves(moves, hardware_.ranks(), hardware_.capabilities.has_collectives);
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
