#include "planner/explain/details.h"

#include <algorithm>
#include <iomanip>

#include "ops/batched.h"
#include "ops/constants.h"
#include "ops/fused.h"
#include "ops/layouts.h"

namespace meshwright {
namespace {

std::string remarks_on(const Plan& plan, const Op& op, bool fused, bool constant) {
  auto is_channels_last = [&](BufferId id) {
    return id != kNoValue && plan.buffers[id].strides.size() == 4 && plan.buffers[id].strides[1] == 1;
  };
  std::vector<std::string> remarks;
  if (fused) remarks.emplace_back("fused");
  if (constant) remarks.emplace_back("constant");
  if (std::ranges::any_of(ops::is<ops::Fused>(op) && ops::Fused{{op}}.has_sums() ? op.inputs : op.outputs,
                          is_channels_last))
    remarks.emplace_back("channels last");
  return remarks.empty() ? "" : concat(" (", join(remarks), ')');
}

}  // namespace

std::vector<ModuleOps> list_by_module(const SegmentPlan& segment, const std::vector<Module>& modules) {
  const Plan& plan = segment.plan;
  auto states = [&](BufferId id) {
    const Buffer& buffer = plan.buffers[id];
    return concat(buffer.layout,
                  buffer.micro_batch && !buffer.micro_batch->is_broadcast() ? concat('/', *buffer.micro_batch) : "");
  };
  std::vector<std::ostringstream> sections(modules.size() + 1);
  auto describe = [&](const Op& op, const Stage& stage, const std::string& remark) {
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
        << op.name.text().substr(op.name.text().find("::") + 2) << ' ' << std::setw(12) << concat(stage.mesh) << ' '
        << join(inputs, " ") << (inputs.empty() ? "-> " : " -> ") << join(results, "; ") << remark;
  };
  for (const Stage& stage : plan.stages) {
    const Constants constants(plan, stage);
    for (size_t position = 0; position < stage.instructions.size(); ++position) {
      const auto* compute = std::get_if<Compute>(&stage.instructions[position].action);
      if (compute == nullptr || ops::is<ops::Copy>(compute->op)) continue;
      if (const auto batch = ops::as<ops::Batched>(compute->op)) {
        for (const Op& member : batch->members()) describe(member, stage, " (batched)");
        continue;
      }
      auto remarks = [&](bool fused) {
        return remarks_on(plan, compute->op, fused, constants.group_of[position] >= 0);
      };
      if (compute->op.outputs.empty() || !segment.fused.contains(compute->op.outputs[0]))
        describe(compute->op, stage, remarks(false));
      for (const BufferId id : compute->op.outputs) {
        const auto chain = segment.fused.find(id);
        if (chain == segment.fused.end()) continue;
        for (const Compute& part : chain->second) describe(part.op, stage, remarks(chain->second.size() > 1));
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
