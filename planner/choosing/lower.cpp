#include "planner/choosing/lower.h"

#include <algorithm>

#include "ops/definition.h"
#include "planner/lowering/lifetimes.h"
#include "planner/lowering/schedule.h"

namespace meshwright {
namespace {

// What a script spends on recording one op, Python and autograd included.
constexpr double kRecordingSeconds = 12e-6;

// Fills in the segment's placements, and what the script adds to its forecast.
void account_for_ports(const Decisions& decisions, int part, const CostModel& costs, SegmentPlan& segment,
                       StepPlan& step) {
  const StepAnalysis& analysis = *decisions.analysis;
  const Link& script = costs.hardware().from_script;
  const auto runs = static_cast<double>(analysis.step.parts[part].runs);
  double script_seconds = 0;
  for (size_t index = 0; index < analysis.graph().ops.size(); ++index) {
    const Step::Place& place = analysis.step.places[index];
    const Op& op = analysis.graph().ops[index];
    if (place.part != part) continue;
    if (place.slot < 0) {
      if (!has(op, Trait::kCrossesMicroBatches)) script_seconds += kRecordingSeconds;
      continue;
    }
    const Placement& wanted =
        (place.is_input ? segment.inputs : segment.outputs).emplace_back(decisions.placement(index));
    const Step::Slot& slot = analysis.step.slots[place.slot];
    if (slot.first_port != static_cast<int>(index) || !place.is_input) continue;
    const TensorType& type = analysis.graph().values[op.outputs[0]];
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
  TimeSpent& time = segment.forecast.time;
  if (costs.hardware().capabilities.overlaps_recording) script_seconds = std::max(script_seconds - time.total(), 0.0);
  time.script = script_seconds + 2 * script.latency_seconds;
}

}  // namespace

std::optional<StepPlan> lower(const Decisions& decisions, const Conditions& conditions, const PassObserver& observe) {
  const StepAnalysis& analysis = *decisions.analysis;
  const CostModel costs(conditions.hardware, decisions.candidate.mesh(), decisions.candidate.micro_batches);
  const std::vector<Phase> phases = assign_phases(analysis, decisions.stages, decisions.schedule);
  StepPlan step;
  step.stage_peaks.resize(decisions.candidate.stages);
  std::vector<int64_t> sent(decisions.candidate.stages);
  for (int part = 0; part < std::ssize(analysis.step.parts); ++part) {
    Lowering lowering{decisions, phases, part, conditions, costs};
    run_lowering_passes(lowering, observe);
    SegmentPlan& segment = step.segments.emplace_back(std::move(lowering.segment));
    const std::optional<Forecast> played = forecast(segment.plan, costs);
    if (!played) return std::nullopt;
    segment.forecast = *played;
    account_for_ports(decisions, part, costs, segment, step);

    const int64_t runs = analysis.step.parts[part].runs;
    for (const auto spent : {&TimeSpent::computing, &TimeSpent::communicating, &TimeSpent::idle, &TimeSpent::script}) {
      step.time.*spent += static_cast<double>(runs) * (segment.forecast.time.*spent);
    }
    for (size_t stage = 0; stage < sent.size(); ++stage) {
      sent[stage] += runs * segment.forecast.stages[stage].sent_bytes;
      step.stage_peaks[stage] =
          std::max(step.stage_peaks[stage], {segment.footprints[stage].total(), lowering.shedding.exhausted[stage]});
    }
    step.cannot_offload = step.cannot_offload || std::ranges::count(lowering.cannot_offload, true) > 0;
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
