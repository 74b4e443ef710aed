#include "planner/lowering/draft_text.h"

#include <algorithm>

#include "ir/plan_text.h"

namespace meshwright {
namespace {

constexpr std::array<const char*, kPhases> kPhaseNames = {"prologue",   "forward",          "forward_2",  "forward_3",
                                                          "forward_4",  "backward",         "backward_2", "backward_3",
                                                          "backward_4", "weight_gradients", "epilogue"};

void task_attributes(auto& io, auto& task) {
  io.choice("phase", task.phase, kPhaseNames, Phase::kEpilogue);
  io.flag("just_in_time", task.just_in_time);
}

}  // namespace

std::string to_text(const Draft& draft) {
  PlanWriter writer(draft.plan);
  TextWriter& out = writer.out;
  writer.write_header();
  for (const Stage& stage : draft.plan.stages) writer.write_stage(stage);
  writer.write_inputs();
  for (const Draft::Task& task : draft.tasks) {
    std::visit([&](const auto& action) { writer.write(action); }, task.action);
    task_attributes(out, task), out.end_line();
  }
  writer.write_outputs();
  for (const auto& [first, parts] : draft.fused) {
    for (const Compute& part : parts)
      out.word("part_of "), write_id(out, first), out.raw(":"), writer.write(part), out.end_line();
  }
  std::vector<ValueId> values = draft.values;
  while (!values.empty() && values.back() == kNoValue) values.pop_back();
  if (!values.empty()) out.word("values "), out.value(values), out.end_line();
  return std::move(out).finish();
}

Draft parse_draft(std::string_view text) {
  Draft draft;
  PlanReader reader(text);
  for (TextReader& in = reader.in; in.next_line(); in.end_line()) {
    if (reader.read_declaration()) continue;
    if (in.take("values")) {
      in.value(draft.values);
    } else if (in.take("part_of")) {
      std::vector<Compute>& parts = draft.fused[read_id(in)];
      in.expect(":"), parts.push_back(reader.read_compute());
    } else {
      std::optional<Boxing> boxing = reader.read_boxing();
      draft.tasks.push_back(boxing ? Draft::Task{std::move(*boxing)} : Draft::Task{reader.read_compute()});
      task_attributes(in, draft.tasks.back());
    }
  }
  draft.plan = std::move(reader.plan);
  draft.plan.buffers.resize(std::max(draft.plan.buffers.size(), draft.values.size()));
  draft.values.resize(draft.plan.buffers.size(), kNoValue);
  return draft;
}

}  // namespace meshwright
