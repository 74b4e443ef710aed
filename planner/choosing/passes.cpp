#include "planner/choosing/passes.h"

#include <algorithm>

#include "ir/plan_text.h"
#include "ops/graph_builder.h"
#include "ops/offloading.h"
#include "planner/graph/casts.h"
#include "planner/graph/decompose.h"
#include "planner/graph/order.h"
#include "planner/graph/repeats.h"
#include "planner/graph/unsorting.h"
#include "planner/graph/widening.h"
#include "planner/lowering/accumulating_matmuls.h"
#include "planner/lowering/carried_casts.h"
#include "planner/lowering/chunks.h"
#include "planner/lowering/draft_text.h"
#include "planner/lowering/fusion.h"
#include "planner/lowering/growth.h"
#include "planner/lowering/lifetimes.h"
#include "planner/lowering/loops.h"
#include "planner/lowering/narrowing.h"
#include "planner/lowering/offload.h"
#include "planner/lowering/reorder.h"
#include "planner/lowering/saved_chains.h"
#include "planner/lowering/schedule.h"
#include "planner/lowering/send_order.h"
#include "planner/lowering/small_updates.h"
#include "planner/lowering/tables.h"
#include "planner/lowering/views.h"
#include "planner/lowering/widenings.h"
#include "planner/verify/verify.h"

namespace meshwright {
namespace {

constexpr int64_t kBucketsInState = 256;

// By stage: the step's values that lie waiting while this segment runs.
std::vector<FullestRank> idle_bytes(const Decisions& decisions, int part) {
  const Step& step = decisions.analysis->step;
  std::vector<bool> used(step.slots.size());
  std::vector<bool> read_later(step.slots.size());
  for (const Step::Place& place : step.places) {
    if (place.slot >= 0 && place.part == part) used[place.slot] = true;
    if (place.is_input && place.part > part) read_later[place.slot] = true;
  }
  std::vector<FullestRank> bytes(decisions.candidate.stages);
  for (size_t number = 0; number < used.size(); ++number) {
    const Step::Slot& slot = step.slots[number];
    if (used[number] || !(slot.stays || (read_later[number] && step.places[slot.first_port].part < part))) continue;
    const Placement placement = decisions.placement(slot.first_port);
    const Buffer whole{step.graph.values[step.graph.ops[slot.first_port].outputs[0]], placement.layout, placement.mesh};
    bytes[decisions.stages[slot.first_port]].add(whole.sole_rank(), Block::aligned(whole.largest_bytes(1)));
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
  for (const Binding& output : plan.outputs) bytes += plan.buffers[output.buffer].mean_bytes(1);
  return std::clamp(bytes / std::ssize(plan.stages) / kBucketsInState, Boxing::kPackedBelow, kBucketBytes);
}

std::vector<int> successors_in(const Lowering& lowering) {
  std::vector<int> successors;
  for (const GraphInput& input : lowering.step().parts[lowering.part].inputs) successors.push_back(input.successor);
  return successors;
}

// An op that streams waits for each part, so only those do that would crowd the device.
void offload_draft(Lowering& lowering) {
  const MemoryOptions& memory = lowering.decisions.memory;
  int64_t most_bytes = memory.copies_ahead ? lowering.conditions.usable_bytes() / 4 : 2 * ops::kStreamedBytes;
  if (lowering.conditions.pins.random_plan && !memory.copies_ahead) most_bytes = 0;
  lowering.cannot_offload = offload(lowering.draft, memory, successors_in(lowering), lowering.costs, most_bytes);
}

std::vector<bool> table_buffers(const Lowering& lowering) {
  const StepAnalysis& analysis = *lowering.decisions.analysis;
  std::vector<bool> serves_table;
  for (const ValueId value : lowering.draft.values)
    serves_table.push_back(value != kNoValue && analysis.tables.table_of(analysis.provenance[value].maker) >= 0);
  return serves_table;
}

void schedule_draft(Lowering& lowering) {
  Draft& draft = lowering.draft;
  SegmentPlan& segment = lowering.segment;
  segment = {.recomputed_ops = lowering.shedding.ops,
             .chunks = lowering.chunks,
             .values = std::move(draft.values),
             .fused = std::move(draft.fused)};
  const int64_t bucket_bytes = lowering.is_tight() ? tight_bucket_bytes(draft.plan) : kBucketBytes;
  segment.plan = schedule(std::move(draft), lowering.decisions.schedule, bucket_bytes,
                          lowering.decisions.memory.copies_ahead ? lowering.conditions.tier_window() : 0);
}

void lay_out_arenas(Lowering& lowering) {
  SegmentPlan& segment = lowering.segment;
  const Conditions& conditions = lowering.conditions;
  const std::vector<FullestRank> idle = idle_bytes(lowering.decisions, lowering.part);
  const BlockHints hints{born_in(lowering.step(), lowering.part), replaced_operands(segment.fused),
                         lowering.can().has_collectives};
  for (size_t number = 0; number < segment.plan.stages.size(); ++number) {
    Stage& stage = segment.plan.stages[number];
    // A worker offloads what lies waiting when it needs the room.
    const int64_t others =
        (lowering.decisions.memory.offloads() ? 0 : idle[number].bytes()) + conditions.held_on(stage.mesh);
    segment.footprints.push_back(
        lay_out_arena(segment.plan, stage, hints, *conditions.scratch, conditions.usable_bytes() - others));
    segment.footprints.back().others = others;
  }
}

bool always(const Lowering&) { return true; }
bool fusing(const Lowering& lowering) { return lowering.can().fuses; }
bool has_tables(const Lowering& lowering) { return lowering.decisions.analysis->tables.count() > 1; }
bool when_tight(const Lowering& lowering) { return lowering.is_tight(); }
bool fusing_unless_tight(const Lowering& lowering) { return fusing(lowering) && !lowering.is_tight(); }

}  // namespace

std::span<const GraphPass> graph_passes() {
  static const std::vector<GraphPass> table = {
      {"reshape_in_16_bits", reshape_in_16_bits},
      {"decompose", decompose},
      {"remove_sorts", remove_sorts},
      {"merge_repeats", merge_repeats},
      {"remove_dead_ops", remove_dead_ops},
      {"widen_gradients", widen_gradients},
      {"order_epilogue", [](Graph& graph) { graph = order_epilogue(std::move(graph)); }},
  };
  return table;
}

std::span<const LoweringPass> lowering_passes() {
  using enum LoweringPass::Leaves;
  using L = Lowering;
  static const std::vector<LoweringPass> table = {
      {"insert_boxing", kDraft, always, [](L& l) { l.draft = insert_boxing(l.decisions, l.phases, l.part, l.costs); }},
      {"carry_casts", kDraft, fusing_unless_tight, [](L& l) { carry_casts(l.draft, successors_in(l)); }},
      {"repeat_saved_chains", kDraft, fusing,
       [](L& l) { repeat_saved_chains(l.draft, l.step().graph.modules, l.conditions.pins.recompute); }},
      {"recompute", kDraft, always,
       [](L& l) { l.shedding = recompute(l.draft, l.decisions, l.conditions.pins.recompute, l.costs); }},
      {"chunk_stretches", kDraft, [](const L& l) { return l.decisions.memory.chunks > 1; },
       [](L& l) {
         l.chunks = chunk_stretches(l.draft, l.decisions, l.costs, l.conditions.pins.random_plan.has_value());
       }},
      {"repeat_widenings", kDraft, fusing, [](L& l) { repeat_widenings(l.draft); }},
      {"fuse_chains", kDraft, fusing, [](L& l) { fuse_chains(l.draft); }},
      {"narrow_results", kDraft, fusing, [](L& l) { narrow_results(l.draft); }},
      {"postpone_conversions", kDraft, when_tight, [](L& l) { postpone_conversions(l.draft); }},
      {"hoist_updates", kDraft, always, [](L& l) { hoist_updates(l.draft, l.is_tight()); }},
      {"share_exchanges", kDraft, has_tables, [](L& l) { share_exchanges(l.draft, table_buffers(l)); }},
      {"join_small_updates", kDraft, fusing, [](L& l) { join_small_updates(l.draft); }},
      {"offload", kDraft, [](const L& l) { return l.decisions.memory.offloads(); }, offload_draft},
      {"batch_tables", kDraft, [](const L& l) { return fusing_unless_tight(l) && has_tables(l); },
       [](L& l) { batch_tables(l.draft, table_buffers(l), l.can().batched_bytes); }},
      {"grow_in_place", kDraft, [](const L& l) { return l.conditions.sizes_vary || l.is_tight(); },
       [](L& l) { grow_in_place(l.draft, l.step().parts[l.part].inputs); }},
      {"resolve_views", kDraft, always, [](L& l) { resolve_views(l.draft, l.costs, l.can().channels_last); }},
      {"accumulate_in_matmuls", kDraft, fusing, [](L& l) { accumulate_in_matmuls(l.draft); }},
      {"schedule", kPlan, always, schedule_draft},
      {"form_loops", kPlan, [](const L& l) { return l.chunks > 1; },
       [](L& l) { form_loops(l.segment.plan, l.chunks); }},
      {"mark_lifetimes", kPlan, always, [](L& l) { l.segment.plan = mark_lifetimes(std::move(l.segment.plan)); }},
      {"lay_out_arena", kPlan, always, lay_out_arenas},
  };
  return table;
}

std::span<const FinalPass> final_passes() {
  static const std::vector<FinalPass> table = {
      {"order_sends", order_sends},
      {"verify", [](Plan& plan) { verify(plan); }},
  };
  return table;
}

void run_graph_passes(Graph& graph, const PassObserver& observe) {
  for (const GraphPass& pass : graph_passes()) {
    pass.run(graph);
    if (observe) observe(pass.name, to_text(graph));
  }
}

void run_lowering_passes(Lowering& lowering, const PassObserver& observe) {
  for (const LoweringPass& pass : lowering_passes()) {
    if (!pass.applies(lowering)) continue;
    pass.run(lowering);
    if (observe)
      observe(pass.name,
              pass.leaves == LoweringPass::kDraft ? to_text(lowering.draft) : to_text(lowering.segment.plan));
  }
}

void run_final_passes(Plan& plan, const PassObserver& observe) {
  for (const FinalPass& pass : final_passes()) {
    pass.run(plan);
    if (observe) observe(pass.name, to_text(plan));
  }
}

}  // namespace meshwright
