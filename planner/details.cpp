#include "planner/details.h"

#include <iomanip>

#include "ir/ops.h"

namespace meshwright {

std::vector<ModuleOps> list_by_module(const SegmentPlan& segment, const std::vector<Module>& modules) {
  const Plan& plan = segment.plan;
  auto states = [&](BufferId id) {
    const Buffer& buffer = plan.buffers[id];
    return concat(buffer.layout, buffer.turn && !buffer.turn->is_broadcast() ? concat('/', *buffer.turn) : "");
  };
  std::vector<std::ostringstream> sections(modules.size() + 1);
  auto describe = [&](const Op& op, const Stage& stage, const char* remark) {
    std::vector<std::string> inputs;
    std::vector<std::string> results;
    for (const BufferId id : op.inputs) {
      if (id != kNoValue) inputs.push_back(states(id));
    }
    for (const BufferId id : op.outputs) {
      if (id != kNoValue) results.push_back(concat(plan.buffers[id].type, ' ', states(id)));
    }
    sections[op.module < 0 ? modules.size() : op.module]
        << "\n  " << std::left << std::setw(9) << (op.backward ? "backward" : "") << std::setw(32)
        << op.name.substr(op.name.find("::") + 2) << ' ' << std::setw(12) << concat(stage.mesh) << ' '
        << join(inputs, " ") << (inputs.empty() ? "-> " : " -> ") << join(results, "; ") << remark;
  };
  for (const Stage& stage : plan.stages) {
    for (const Instruction& instruction : stage.instructions) {
      const auto* compute = std::get_if<Compute>(&instruction.action);
      if (compute == nullptr || compute->op.name == ops::kCopy) continue;
      if (!compute->op.name.starts_with(ops::kFused)) describe(compute->op, stage, "");
      for (const BufferId id : compute->op.outputs) {
        const auto chain = segment.fused.find(id);
        if (chain == segment.fused.end()) continue;
        for (const Compute& part : chain->second) describe(part.op, stage, chain->second.size() > 1 ? " (fused)" : "");
      }
    }
  }
  std::vector<ModuleOps> list;
  for (size_t index = 0; index < sections.size(); ++index) {
    const std::string ops = sections[index].str();
    if (ops.empty()) continue;
    const std::string title = index == modules.size() ? "(outside any module)" : modules[index].path;
    list.push_back({title.empty() ? "(the outermost module)" : title, ops.substr(1)});
  }
  return list;
}

std::string describe_by_module(const SegmentPlan& segment, const std::vector<Module>& modules) {
  std::vector<std::string> texts;
  for (const auto& [title, lines] : list_by_module(segment, modules)) texts.push_back(concat(title, '\n', lines));
  return join(texts, "\n");
}

}  // namespace meshwright
