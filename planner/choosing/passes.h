#pragma once

#include "planner/choosing/segment_plan.h"
#include "planner/lowering/boxing.h"
#include "planner/lowering/recompute.h"

// The tables of passes. They are what runs, what `plan --dump-passes` writes, and what docs/internals/passes.md lists.
namespace meshwright {

// Hears each pass's name, and the text of what it has left.
using PassObserver = std::function<void(std::string_view pass, std::string text)>;

// These run once on each segment, before its step is analysed.
struct GraphPass {
  const char* name;
  void (*run)(Graph&);
};
std::span<const GraphPass> graph_passes();
void run_graph_passes(Graph& graph, const PassObserver& observe = {});

// One segment of a step on its way from decisions to a plan.
struct Lowering {
  const Decisions& decisions;
  const std::vector<Phase>& phases;
  int part;
  const Conditions& conditions;
  const CostModel& costs;

  Draft draft;
  SegmentPlan segment;
  Shedding shedding;
  std::vector<bool> cannot_offload;  // By stage: as much as was asked.
  int chunks = 1;                    // If any stretch has a loop of its own.

  const Step& step() const { return decisions.analysis->step; }
  const Capabilities& can() const { return conditions.hardware.capabilities; }
  bool is_tight() const { return decisions.memory.tight; }
};

// These run for each candidate that the planner tries.
struct LoweringPass {
  enum Leaves : uint8_t { kDraft, kPlan };

  const char* name;
  Leaves leaves;
  bool (*applies)(const Lowering&);
  void (*run)(Lowering&);
};
std::span<const LoweringPass> lowering_passes();
void run_lowering_passes(Lowering& lowering, const PassObserver& observe = {});

// These run on the chosen plan alone.
struct FinalPass {
  const char* name;
  void (*run)(Plan&);
};
std::span<const FinalPass> final_passes();
void run_final_passes(Plan& plan, const PassObserver& observe = {});

}  // namespace meshwright
