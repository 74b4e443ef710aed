#include "planner/phases.h"

#include <algorithm>

namespace meshwright {

std::vector<Phase> assign_phases(const Study& study, const Stages& stages, Schedule schedule) {
  using enum Phase;
  const Graph& graph = study.graph();
  std::vector<Phase> phases(graph.ops.size(), kEpilogue);
  auto makers = [&](size_t index, auto visit) {
    if (study.step.places[index].is_input) return;
    for (const ValueId value : graph.ops[index].inputs) {
      if (value != kNoValue) visit(study.provenance[value].maker);
    }
  };
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Step::Place& place = study.step.places[index];
    if (place.turn) {
      // The forward phase flows only upwards, so that a stage can run ahead in it.
      phases[index] = graph.ops[index].backward ? kBackward : kForward;
      makers(index, [&](int maker) {
        if (phases[maker] == kBackward || (phases[maker] == kForward && stages[maker] > stages[index]))
          phases[index] = kBackward;
      });
    } else if (place.is_input || (place.slot < 0 && study.passes_weight(index))) {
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
                               int turns) {
  using enum Phase;
  std::vector<Pass> passes;
  auto add = [&](int begin, int end, int turn) {
    if (begin < end && turn < turns) passes.push_back({begin, end, turn});
  };
  auto run = [&](Phase phase, int turn) {
    const Passage& own = passages.at(static_cast<size_t>(phase));
    if (!repeats(phase) || turn == 0) add(own.receives, own.body, turn);
    if (repeats(phase)) add(own.receives, own.body, turn + 1);
    add(own.body, own.end, turn);
  };

  run(kPrologue, turns - 1);
  const int ahead = schedule == Schedule::kGpipe ? turns : std::min(stages - 1 - stage, turns);
  // A later stage puts off more weight gradients, to fill the time in which it would wait for the earlier ones to end.
  const int behind = schedule == Schedule::kZeroBubble ? std::min(stage, turns) : 0;
  for (int turn = 0; turn < ahead; ++turn) run(kForward, turn);
  for (int turn = 0; turn < turns + behind; ++turn) {
    if (turn + ahead < turns) run(kForward, turn + ahead);
    if (turn < turns) run(kBackward, turn);
    if (turn >= behind) run(kWeightGradients, turn - behind);
  }
  run(kEpilogue, turns - 1);
  return passes;
}

}  // namespace meshwright
