#include "planner/choosing/step_planning.h"

namespace meshwright {
namespace {

// Each choice may bring in ops whose scratch memory is yet to be measured.
constexpr int kMostChoices = 3;

void hold_in_place(Step& step, const Candidate& candidate) {
  for (Step::Slot& slot : step.slots) {
    slot.keeps_stage = candidate.stage_on(slot.now.mesh).has_value();
    slot.fixed = slot.keeps_stage && (slot.weight || !slot.written);
  }
}

Choice choose_and_measure(Space& space, const CachedStrategy* cached, const StepQuestion& question, Stopwatch& watch) {
  const Conditions& conditions = question.conditions;
  for (int round = 1;; ++round) {
    Choice choice = cached != nullptr ? cached->follow(space, conditions, watch) : choose(space, conditions, watch);
    if (!question.measure_scratch || !is_near_limit(choice.plan, conditions)) return choice;
    bool learnt = false;
    for (const SegmentPlan& segment : choice.plan.segments) learnt = question.measure_scratch(segment.plan) || learnt;
    if (learnt) choice.plan = lower(choice.decisions, conditions).value();
    watch.lap(Stopwatch::kLowering);
    if (!learnt || choice.plan.peak_bytes <= conditions.usable_bytes() || round == kMostChoices) return choice;
  }
}

}  // namespace

bool is_near_limit(const StepPlan& plan, const Conditions& conditions) {
  return conditions.pins.memory_limit || plan.peak_bytes >= conditions.hardware.memory_bytes / 2;
}

StepAnswer plan_one_step(Step step, const StepQuestion& question, Stopwatch& watch) {
  const Conditions& conditions = question.conditions;
  if (question.mesh) hold_in_place(step, *question.mesh);
  StepAnswer answer{
      .space = std::make_unique<Space>(std::move(step), conditions.hardware, conditions.pins, question.mesh),
      .keeps_mesh = question.mesh.has_value()};
  auto attempt = [&](const CachedStrategy* cached) {
    answer.choice = choose_and_measure(*answer.space, cached, question, watch);
    answer.fits = answer.choice.plan.peak_bytes <= conditions.usable_bytes();
    answer.searched = cached == nullptr;
  };
  const CachedStrategy* cached = question.find_cached ? question.find_cached(*answer.space) : nullptr;
  watch.lap(Stopwatch::kAnalysis);
  attempt(cached);
  if (!answer.fits && !answer.searched) attempt(nullptr);
  if (!answer.fits && answer.keeps_mesh && question.may_move_weights) {
    answer.space = std::make_unique<Space>(join_segments(question.segments, question.links), conditions.hardware,
                                           conditions.pins, std::nullopt);
    answer.keeps_mesh = false;
    attempt(nullptr);
  }
  return answer;
}

StepPlan follow(Step step, const CachedStrategy& strategy, const StepQuestion& question, Stopwatch& watch) {
  hold_in_place(step, question.mesh.value());
  Space space(std::move(step), question.conditions.hardware, question.conditions.pins, question.mesh);
  return choose_and_measure(space, &strategy, question, watch).plan;
}

}  // namespace meshwright
