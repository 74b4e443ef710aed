#include "planner/stages/phases.h"

#include <algorithm>

namespace meshwright {
namespace {

// Where a value that was made in `phase` can be used on another stage. A forward phase flows only upwards, so that a
// stage can run ahead in it, and what flows against a pass begins its next lap.
Phase phase_on_arrival(Phase phase, int from_stage, int to_stage, int laps) {
  const bool forward = phase < Phase::kBackward;
  if (forward ? from_stage <= to_stage : from_stage >= to_stage) return phase;
  if (lap_of(phase) + 1 < laps) return later(phase, 1);
  return forward ? Phase::kBackward : phase;
}

// The laps and micro-batches of one pass, in order. A group that fills the pipeline goes through each lap in turn.
std::vector<std::pair<int, int>> interleave(int groups, int micro_batches, int laps) {
  std::vector<std::pair<int, int>> order;
  for (int group = 0; group < groups; ++group) {
    const Run own = share_of(micro_batches, groups, group);
    for (int lap = 0; lap < laps; ++lap) {
      for (int64_t micro_batch = own.start; micro_batch < own.end(); ++micro_batch)
        order.emplace_back(lap, micro_batch);
    }
  }
  return order;
}

}  // namespace

std::vector<Phase> assign_phases(const StepAnalysis& analysis, const Stages& stages, Schedule schedule) {
  using enum Phase;
  const Graph& graph = analysis.graph();
  std::vector<Phase> phases(graph.ops.size(), kEpilogue);
  const int laps = schedule == Schedule::kInterleaved ? kMostLaps : 1;
  std::vector<bool> follows_gradient(graph.ops.size());
  auto makers = [&](size_t index, auto visit) {
    if (analysis.step.places[index].is_input) return;
    for (const ValueId value : graph.ops[index].inputs) {
      if (value != kNoValue) visit(analysis.provenance[value].maker);
    }
  };
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Step::Place& place = analysis.step.places[index];
    if (place.micro_batch) {
      phases[index] = graph.ops[index].backward ? kBackward : kForward;
      makers(index, [&](int maker) {
        if (!repeats(phases[maker])) return;
        follows_gradient[index] = follows_gradient[index] || phases[maker] >= kBackward;
        phases[index] = std::max(phases[index], phase_on_arrival(phases[maker], stages[maker], stages[index], laps));
      });
    } else if (place.is_input || (place.slot < 0 && analysis.passes_weight(index))) {
      phases[index] = kPrologue;
      makers(index, [&](int maker) {
        phases[index] = std::max(phases[index], phases[maker] == kPrologue ? kPrologue : kEpilogue);
      });
    }
  }
  std::vector<bool> awaited(graph.ops.size());
  std::vector<Phase> first_use(graph.ops.size(), kEpilogue);
  for (size_t index = graph.ops.size(); index-- > 0;) {
    // What the backward pass makes from saved values alone waits for the lap that uses it.
    if (phases[index] == kBackward && !follows_gradient[index] && lap_of(first_use[index]) > 0)
      phases[index] = first_use[index];
    if (phases[index] == kBackward && schedule == Schedule::kZeroBubble && !awaited[index])
      phases[index] = kWeightGradients;
    if (phases[index] == kEpilogue) continue;
    makers(index, [&](int maker) {
      if (phases[maker] == kEpilogue) phases[maker] = kPrologue;
      first_use[maker] = std::min(first_use[maker], phases[index]);
      if (awaited[index] || stages[maker] != stages[index]) awaited[maker] = true;
    });
  }
  return phases;
}

std::vector<Pass> order_passes(const std::array<Passage, kPhases>& passages, Schedule schedule, int stage, int stages,
                               int micro_batches, int laps) {
  using enum Phase;
  std::vector<Pass> passes;
  auto add = [&](int begin, int end, int micro_batch) {
    if (begin < end && micro_batch < micro_batches) passes.push_back({begin, end, micro_batch});
  };
  auto run = [&](Phase phase, int micro_batch) {
    const Passage& own = passages.at(static_cast<size_t>(phase));
    if (!repeats(phase) || micro_batch == 0) add(own.receives, own.body, micro_batch);
    if (repeats(phase)) add(own.receives, own.body, micro_batch + 1);
    add(own.body, own.end, micro_batch);
  };

  run(kPrologue, micro_batches - 1);
  const int groups = std::max(micro_batches / stages, 1);
  const std::vector<std::pair<int, int>> order = interleave(groups, micro_batches, laps);
  const auto count = static_cast<int>(order.size());
  auto run_item = [&](Phase pass, int item) { run(later(pass, order[item].first), order[item].second); };
  // With laps the last stage too must be ahead by all but one, and each hop gets a micro-batch's time for its send.
  const auto group = static_cast<int>(share_of(micro_batches, groups, 0).length);
  const int lead = (laps - 1) * group + (laps > 1 ? 2 : 1) * (stages - 1 - stage);
  const int ahead = schedule == Schedule::kGpipe ? count : std::min(lead, count);
  // A later stage puts off more weight gradients, to fill the time in which it would wait for the earlier ones to end.
  const int behind = schedule == Schedule::kZeroBubble ? std::min(stage, count) : 0;
  for (int item = 0; item < ahead; ++item) run_item(kForward, item);
  for (int item = 0; item < count + behind; ++item) {
    if (item + ahead < count) run_item(kForward, item + ahead);
    if (item < count) run_item(kBackward, item);
    if (item >= behind) run(kWeightGradients, item - behind);
  }
  run(kEpilogue, micro_batches - 1);
  return passes;
}

}  // namespace meshwright
