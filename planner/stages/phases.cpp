#include "planner/stages/phases.h"

#include <algorithm>

namespace meshwright {

std::vector<Phase> assign_phases(const StepAnalysis& analysis, const Stages& stages, Schedule schedule) {
  using enum Phase;
  const Graph& graph = analysis.graph();
  std::vector<Phase> phases(graph.ops.size(), kEpilogue);
  auto makers = [&](size_t index, auto visit) {
    if (analysis.step.places[index].is_input) return;
    for (const ValueId value : graph.ops[index].inputs) {
      if (value != kNoValue) visit(analysis.provenance[value].maker);
    }
  };
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Step::Place& place = analysis.step.places[index];
    if (place.micro_batch) {
      // The forward phase flows only upwards, so that a stage can run ahead in it.
      phases[index] = graph.ops[index].backward ? kBackward : kForward;
      makers(index, [&](int maker) {
        if (phases[maker] == kBackward || (phases[maker] == kForward && stages[maker] > stages[index]))
          phases[index] = kBackward;
      });
    } else if (place.is_input || (place.slot < 0 && analysis.passes_weight(index))) {
      phases[index] = kPrologue;
      makers(index, [&](int maker) {
        phases[index] = std::max(phases[index], phases[maker] == kPrologue ? kPrologue : kEpilogue);
      });
    }
  }
  std::vector<bool> awaited(graph.ops.size());
  for (size_t index = graph.ops.size(); index-- > 0;) {
    if (phases[index] == kBackward && schedule == Schedule::kZeroBubble && !awaited[index])
      phases[index] = kWeightGradients;
    if (phases[index] == kEpilogue) continue;
    makers(index, [&](int maker) {
      if (phases[maker] == kEpilogue) phases[maker] = kPrologue;
      if (awaited[index] || stages[maker] != stages[index]) awaited[maker] = true;
    });
  }
  return phases;
}

std::vector<Pass> order_passes(const std::array<Passage, kPhases>& passages, Schedule schedule, int stage, int stages,
                               int micro_batches) {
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
  const int ahead = schedule == Schedule::kGpipe ? micro_batches : std::min(stages - 1 - stage, micro_batches);
  // A later stage puts off more weight gradients, to fill the time in which it would wait for the earlier ones to end.
  const int behind = schedule == Schedule::kZeroBubble ? std::min(stage, micro_batches) : 0;
  for (int micro_batch = 0; micro_batch < ahead; ++micro_batch) run(kForward, micro_batch);
  for (int micro_batch = 0; micro_batch < micro_batches + behind; ++micro_batch) {
    if (micro_batch + ahead < micro_batches) run(kForward, micro_batch + ahead);
    if (micro_batch < micro_batches) run(kBackward, micro_batch);
    if (micro_batch >= behind) run(kWeightGradients, micro_batch - behind);
  }
  run(kEpilogue, micro_batches - 1);
  return passes;
}

}  // namespace meshwright
