#include "planner/lower.h"

#include <algorithm>

#include "ir/ops.h"
#include "planner/arena.h"
#include "planner/fusion.h"
#include "planner/lifetimes.h"
#include "planner/narrowing.h"
#include "planner/recompute.h"
#include "planner/reorder.h"
#include "planner/saved_chains.h"
#include "planner/schedule.h"
#include "planner/views.h"
#include "planner/widenings.h"

namespace meshwright {
namespace {

// What a script spends on recording one op, Python and autograd included.
constexpr double kRecordingSeconds = 12e-6;
constexpr int64_t kBucketsInState = 256;

// Fills in the segment's placements, and what the script adds to its forecast.
void account_for_ports(const Decisions& decisions, int part, const CostModel& costs, SegmentPlan& segment,
                       StepPlan& step) {
  const Study& study = *decisions.study;
  const Link& script = costs.hardware().from_script;
  const auto runs = static_cast<double>(study.step.parts[part].runs);
  double& script_seconds = segment.forecast.time.script = 2 * script.latency_seconds;
  for (size_t index = 0; index < study.graph().ops.size(); ++index) {
    const Step::Place& place = study.step.places[index];
    const Op& op = study.graph().ops[index];
    if (place.part != part) continue;
    if (place.slot < 0) {
      if (op.name != ops::kEnterTurn && op.name != ops::kLeaveTurn) script_seconds += kRecordingSeconds;
      continue;
    }
    const Placement& wanted =
        (place.is_input ? segment.inputs : segment.outputs).emplace_back(decisions.placement(index));
    const Step::Slot& slot = study.step.slots[place.slot];
    if (slot.first_port != static_cast<int>(index) || !place.is_input) continue;
    const TensorType& type = study.graph().values[op.outputs[0]];
    if (slot.upload && !slot.weight) {
      script_seconds += costs.upload(type, wanted.layout);
    } else if (slot.now.resident() && slot.now != wanted) {
      const double seconds =
          slot.now.mesh == wanted.mesh
              ? costs.conversion(type, {}, slot.now.layout, wanted.layout).seconds()
              : costs.transfer(costs.bytes(type, wanted.layout, {}), 0, costs.hardware().ranks() - 1).seconds();
      step.placing_seconds += slot.stays ? seconds / kExpectedSteps : seconds * runs;
    }
  }
}

// By stage: the step's values that lie waiting while this segment runs.
std::vector<int64_t> idle_bytes(const Decisions& decisions, int part) {
  const Step& step = decisions.study->step;
  std::vector<bool> used(step.slots.size());
  std::vector<bool> read_later(step.slots.size());
  for (const Step::Place& place : step.places) {
    if (place.slot >= 0 && place.part == part) used[place.slot] = true;
    if (place.is_input && place.part > part) read_later[place.slot] = true;
  }
  std::vector<int64_t> bytes(decisions.candidate.stages);
  for (size_t number = 0; number < used.size(); ++number) {
    const Step::Slot& slot = step.slots[number];
    if (used[number] || !(slot.stays || (read_later[number] && step.places[slot.first_port].part < part))) continue;
    const Placement placement = decisions.placement(slot.first_port);
    const Buffer whole{step.graph.values[step.graph.ops[slot.first_port].outputs[0]], placement.layout, placement.mesh};
    bytes[decisions.stages[slot.first_port]] += Block::aligned(whole.largest_bytes(1));
  }
  return bytes;
}

// By output.
std::vector<bool> born_in(const Step& step, int part) {
  std::vector<bool> born;
  for (const Step::Place& place : step.places) {
    if (place.part == part && place.slot >= 0 && !place.is_input) born.push_back(step.slots[place.slot].born);
  }
  return born;
}

// What is under way in buckets is a small part of what a rank holds anyway.
int64_t tight_bucket_bytes(const Plan& plan) {
  int64_t bytes = 0;
  for (const Binding& output : plan.outputs) bytes += plan.buffers[output.buffer].largest_bytes(1);
  return std::clamp(bytes / std::ssize(plan.stages) / kBucketsInState, Boxing::kPackedBelow, kBucketBytes);
}

SegmentPlan lower_segment(const Decisions& decisions, const std::vector<Phase>& phases, int part,
                          const Conditions& conditions, const CostModel& costs, Shedding& shedding) {
  const Step& step = decisions.study->step;
  const bool tight = decisions.thrift.tight;
  Draft draft = insert_boxing(decisions, phases, part, costs);
  if (conditions.pins.fuses && !tight) {
    std::vector<int> successors;
    for (const GraphInput& input : step.parts[part].inputs) successors.push_back(input.successor);
    carry_casts(draft, successors);
  }
  if (conditions.pins.fuses) repeat_saved_chains(draft, step.graph, conditions.pins.recompute);
  shedding = recompute(draft, decisions, conditions.pins.recompute, costs);
  if (conditions.pins.fuses_sums) repeat_widenings(draft);
  if (conditions.pins.fuses) fuse_chains(draft, conditions.pins.fuses_sums);
  narrow_results(draft);
  if (tight) postpone_conversions(draft);
  hoist_updates(draft, tight);
  join_small_updates(draft);
  resolve_views(draft, costs, conditions.pins.channels_last);
  if (conditions.pins.fuses) accumulate_in_matmuls(draft);

  SegmentPlan segment{
      .recomputed_ops = shedding.ops, .values = std::move(draft.values), .fused = std::move(draft.fused)};
  const int64_t bucket_bytes = tight ? tight_bucket_bytes(draft.plan) : kBucketBytes;
  Plan& plan = segment.plan = mark_lifetimes(schedule(std::move(draft), decisions.schedule, bucket_bytes));
  const std::vector<int64_t> idle = idle_bytes(decisions, part);
  const BlockHints hints{born_in(step, part), replaced_operands(segment.fused), conditions.pins.has_collectives};
  for (size_t number = 0; number < plan.stages.size(); ++number) {
    Stage& stage = plan.stages[number];
    const int64_t others = idle[number] + conditions.held_on(stage.mesh);
    segment.footprints.push_back(
        lay_out_arena(plan, stage, hints, *conditions.scratch, conditions.usable_bytes() - others));
    segment.footprints.back().others = others;
  }
  return segment;
}

}  // namespace

int64_t Conditions::held_on(const Mesh& mesh) const {
  return held_bytes.empty() ? 0 : std::ranges::max(std::span(held_bytes).subspan(mesh.first, mesh.ranks()));
}

int64_t SegmentPlan::peak_bytes() const { return std::ranges::max_element(footprints, {}, &Footprint::total)->total(); }

std::optional<StepPlan> lower(const Decisions& decisions, const Conditions& conditions) {
  const Study& study = *decisions.study;
  const CostModel costs(conditions.hardware, decisions.candidate.mesh(), decisions.candidate.turns);
  const std::vector<Phase> phases = assign_phases(study, decisions.stages, decisions.schedule);
  StepPlan step;
  step.stage_peaks.resize(decisions.candidate.stages);
  std::vector<int64_t> sent(decisions.candidate.stages);
  for (int part = 0; part < std::ssize(study.step.parts); ++part) {
    Shedding shedding;
    SegmentPlan& segment =
        step.segments.emplace_back(lower_segment(decisions, phases, part, conditions, costs, shedding));
    const std::optional<Forecast> played = forecast(segment.plan, costs);
    if (!played) return std::nullopt;
    segment.forecast = *played;
    account_for_ports(decisions, part, costs, segment, step);

    const int64_t runs = study.step.parts[part].runs;
    for (const auto spent : {&TimeSpent::computing, &TimeSpent::communicating, &TimeSpent::idle, &TimeSpent::script}) {
      step.time.*spent += static_cast<double>(runs) * (segment.forecast.time.*spent);
    }
    for (size_t stage = 0; stage < sent.size(); ++stage) {
      sent[stage] += runs * segment.forecast.stages[stage].sent_bytes;
      step.stage_peaks[stage] =
          std::max(step.stage_peaks[stage], {segment.footprints[stage].total(), shedding.exhausted[stage]});
    }
    step.peak_bytes = std::max(step.peak_bytes, segment.peak_bytes());
  }
  step.sent_bytes = std::ranges::max(sent);
  return step;
}

SegmentPlan lower_moves(const std::vector<Move>& moves, int ranks, bool has_collectives) {
  SegmentPlan segment{mark_lifetimes(schedule(draft_moves(moves, ranks), Schedule::kGpipe))};
  segment.footprints = {
      lay_out_arena(segment.plan, segment.plan.stages[0], {.has_collectives = has_collectives}, {}, INT64_MAX)};
  for (const Move& move : moves) {
    segment.inputs.push_back(move.from);
    segment.outputs.push_back(move.to);
  }
  return segment;
}

}  // namespace meshwright
