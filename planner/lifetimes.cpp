#include "planner/lifetimes.h"

namespace meshwright {

Program mark_lifetimes(Program program) {
  std::vector<bool> needed_later(program.buffers.size());
  for (const Binding& input : program.inputs) needed_later[input.buffer] = input.kept;
  for (const Binding& output : program.outputs) needed_later[output.buffer] = true;

  for (auto instruction = program.instructions.rbegin(); instruction != program.instructions.rend(); ++instruction) {
    const auto* wait = std::get_if<Wait>(&instruction->action);
    const Instruction& user = wait == nullptr ? *instruction : program.instructions[wait->instruction];
    for (const std::vector<BufferId>& buffers : {user.reads(), user.writes()}) {
      for (const BufferId buffer : buffers) {
        if (!needed_later[buffer]) instruction->dying.push_back(buffer);
        needed_later[buffer] = true;
      }
    }
  }
  return program;
}

}  // namespace meshwright
