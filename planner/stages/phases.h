#pragma once

#include <array>

#include "ir/pins.h"
#include "ir/plan.h"
#include "planner/stages/stages.h"

namespace meshwright {

// The passages of a stage's instructions. The middle three run once for each micro-batch. The last of those holds what
// no other stage waits for, which is the weights' gradients, and only the zero-bubble schedule keeps it apart.
enum class Phase : uint8_t { kPrologue, kForward, kBackward, kWeightGradients, kEpilogue };
constexpr size_t kPhases = 5;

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
                               int micro_batches);

}  // namespace meshwright
