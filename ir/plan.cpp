#include "ir/plan.h"

#include <array>
#include <ostream>

#include "ir/overloaded.h"
#include "ir/region.h"

namespace meshwright {
namespace {

std::vector<BufferId> operands(const Instruction& instruction, std::vector<ValueId> Op::*side,
                               BufferId Conversion::*end) {
  std::vector<BufferId> buffers;
  if (const auto* compute = std::get_if<Compute>(&instruction.action)) buffers = compute->op.*side;
  if (const auto* boxing = std::get_if<Boxing>(&instruction.action)) {
    for (const Conversion& conversion : boxing->conversions) buffers.push_back(conversion.*end);
  }
  std::erase(buffers, kNoValue);
  return buffers;
}

}  // namespace

std::vector<BufferId> Instruction::reads() const { return operands(*this, &Op::inputs, &Conversion::from); }

std::vector<BufferId> Instruction::writes() const { return operands(*this, &Op::outputs, &Conversion::to); }

Shape Program::local_shape(BufferId buffer) const {
  return shape_of(piece_of(buffers[buffer].type.shape, buffers[buffer].layout, mesh, rank));
}

const char* name_of(BoxingKind kind) {
  constexpr std::array kNames = {"slice", "mask", "pad", "all_gather", "all_to_all", "reduce_scatter", "all_reduce"};
  return kNames.at(static_cast<size_t>(kind));
}

std::ostream& operator<<(std::ostream& out, const Program& program) {
  auto describe = [&](BufferId id) { return concat(program.buffers[id].type, ' ', program.buffers[id].layout); };
  const Overloaded print{
      [&](const Compute& compute) {
        out << compute.op << " :";
        for (const BufferId id : compute.op.outputs) {
          if (id != kNoValue) out << ' ' << describe(id);
        }
        if (compute.idle) out << " idle";
      },
      [&](const Boxing& boxing) {
        out << name_of(boxing.kind);
        for (const auto& [from, to] : boxing.conversions) out << " %" << from << "->%" << to << ' ' << describe(to);
      },
      [&](const Wait& wait) { out << "wait " << wait.instruction; },
  };
  for (const Binding& input : program.inputs)
    out << "input %" << input.buffer << " : " << describe(input.buffer) << '\n';
  for (size_t position = 0; position < program.instructions.size(); ++position) {
    out << position << ": ";
    std::visit(print, program.instructions[position].action);
    out << '\n';
  }
  for (const Binding& output : program.outputs) out << "output %" << output.buffer << '\n';
  return out;
}

}  // namespace meshwright
