#pragma once

#include <array>

#include "ir/pins.h"
#include "ir/plan.h"
#include "planner/stages/stages.h"

namespace meshwright {

// Under the interleaved schedule a pass goes through all the stages several times, and each such lap is a phase.
constexpr int kMostLaps = 4;

// The passages of a stage's instructions. All but the first and the last run once for each micro-batch. Only the
// zero-bubble schedule keeps the weights' gradients apart, for which no other stage waits.
enum class Phase : uint8_t {
  kPrologue,
  kForward,
  kForward2,
  kForward3,
  kForward4,
  kBackward,
  kBackward2,
  kBackward3,
  kBackward4,
  kWeightGradients,
  kEpilogue,
};
constexpr size_t kPhases = static_cast<size_t>(Phase::kEpilogue) + 1;

// From 0.
constexpr int lap_of(Phase phase) {
  if (phase < Phase::kForward || phase >= Phase::kWeightGradients) return 0;
  return (static_cast<int>(phase) - static_cast<int>(Phase::kForward)) % kMostLaps;
}
constexpr Phase later(Phase phase, int laps) { return static_cast<Phase>(static_cast<int>(phase) + laps); }

constexpr bool repeats(Phase phase) { return phase != Phase::kPrologue && phase != Phase::kEpilogue; }

// By op. Without micro-batches, all but the casts of weights is epilogue.
std::vector<Phase> assign_phases(const StepAnalysis& analysis, const Stages& stages, Schedule schedule);

// Where a phase lies in a stage's instructions: first the receives that it needs, and then the rest.
struct Passage {
  int receives = 0;
  int body = 0;
  int end = 0;
};

// Receives are begun one micro-batch ahead, so that they travel while the stage computes.
std::vector<Pass> order_passes(const std::array<Passage, kPhases>& passages, Schedule schedule, int stage, int stages,
                               int micro_batches, int laps = 1);

}  // namespace meshwright
