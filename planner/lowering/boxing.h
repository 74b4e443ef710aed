#pragma once

#include "autoparallel/search/search.h"
#include "planner/lowering/draft.h"

namespace meshwright {

// How far a plan goes to save memory, at a cost in time.
struct MemoryOptions {
  bool tight = false;  // Its instructions are ordered for a low peak, and not for overlap.
  std::vector<int64_t>
      shed;        // By stage, or empty: the bytes of one micro-batch's saved activations that are to be dropped.
  int chunks = 1;  // At most, for each MLP or its like.
  std::vector<int64_t> offloaded;  // By stage, or empty: how far offloading is to lower the peak.
  bool copies_ahead = true;  // Copies to and from the next tier may hold memory, so as to pass beside the computing.

  static constexpr int kMostChunks = 16;
  static constexpr int64_t kAll = INT64_MAX / 4;
  bool offloads() const { return !offloaded.empty(); }
  int64_t shed_bytes(size_t stage) const { return shed.empty() ? 0 : shed[stage]; }
};

// Everything that has been decided about a step.
struct Decisions {
  const StepAnalysis* analysis = nullptr;
  Candidate candidate;
  Strategy strategy;
  Stages stages;
  Schedule schedule = Schedule::kOneForwardOneBackward;
  MemoryOptions memory;

  // Only what runs once can have loops of its own.
  bool may_have_loops() const { return candidate.stages == 1 && (candidate.micro_batches == 1 || candidate.chunked); }
  // An axis that routes rows to experts, or divides an attention's positions, is named for that whatever its role.
  std::string name() const;
  // Of the slot that port op number `port` belongs to.
  Placement placement(size_t port) const {
    return {candidate.mesh(stages[port]), strategy.layout(analysis->ties.node_of[port], &Signature::outputs, 0)};
  }
};

// Gives every op of one of the step's segments its operands on its stage, in the layouts of its signatures.
Draft insert_boxing(const Decisions& decisions, const std::vector<Phase>& phases, int part, const CostModel& costs);

// The draft consumes the values as they were. It has one stage, of all `ranks` ranks.
Draft draft_moves(const std::vector<Move>& moves, int ranks);

}  // namespace meshwright
