#include "planner/lowering/lifetimes.h"

namespace meshwright {

// Each micro-batch passes through the phases in the order in which they stand, so the last use there is the last in
// time.
Plan mark_lifetimes(Plan plan) {
  std::vector<bool> needed_later(plan.buffers.size());
  for (const Binding& input : plan.inputs) needed_later[input.buffer] = input.kept;
  for (const Binding& output : plan.outputs) needed_later[output.buffer] = true;

  for (Stage& stage : plan.stages) {
    for (auto instruction = stage.instructions.rbegin(); instruction != stage.instructions.rend(); ++instruction) {
      const auto* wait = std::get_if<Wait>(&instruction->action);
      const Instruction& user = wait == nullptr ? *instruction : stage.instructions[wait->instruction];
      for (const std::vector<BufferId>& buffers : {user.reads(), user.writes()}) {
        for (const BufferId buffer : buffers) {
          if (needed_later[buffer] || !stage.mesh.contains(plan.buffers[buffer].mesh.first)) continue;
          instruction->dying.push_back(buffer);
          needed_later[buffer] = true;
        }
      }
    }
  }
  return plan;
}

}  // namespace meshwright
