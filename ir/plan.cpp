#include "ir/plan.h"

#include <algorithm>
#include <ostream>

#include "ir/overloaded.h"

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

Region Buffer::piece(Seat seat) const {
  const Region held = piece_of(type.shape, layout, mesh, seat.rank);
  return turn && turn->is_split() ? intersect(held, turn_of(type.shape, *turn, seat.turn, seat.turns)) : held;
}

Shape Buffer::largest_shape(int turns) const {
  Shape shape = type.shape;
  int64_t rows = turn ? turn->extent : 0;  // Of the turn's factor, on one rank.
  bool entangled = false;
  for (size_t axis = 0; axis < layout.size(); ++axis) {
    const Sbp& state = layout[axis];
    if (!state.is_split()) continue;
    int64_t before = state.extent;
    for (size_t outer = 0; outer < axis; ++outer) {
      if (layout[outer] == state) before = share_of(before, mesh.axes[outer], 0).length;
    }
    const int64_t after = share_of(before, mesh.axes[axis], 0).length;
    shape[state.dim] = shape[state.dim] / before * after;
    if (state == turn) rows = after;
    entangled = entangled || (turn && !compatible(state, *turn));
  }
  if (!turn || !turn->is_split()) return shape;
  int64_t& size = shape[turn->dim];
  // Where the factors overlap, any seat may have the most.
  size = entangled ? std::min(size, type.shape[turn->dim] / turn->extent * share_of(turn->extent, turns, 0).length)
                   : size / rows * share_of(rows, turns, 0).length;
  return shape;
}

Compute::Share Compute::share(Seat seat) const {
  const Shape& whole = loops.type.shape;
  const Shape local = loops.local_shape(seat);
  Share own{op, product(local) == 0, flops};
  for (size_t factor = 0; factor < whole.size(); ++factor) {
    if (local[factor] != whole[factor]) own.flops = own.flops / whole[factor] * local[factor];
  }
  for (const SizeArg& size : size_args) {
    Arg& arg = own.op.args[size.arg];
    int64_t& number = size.element < 0 ? std::get<int64_t>(arg) : std::get<Ints>(arg)[size.element];
    number = number / whole[size.factor] * local[size.factor];
  }
  return own;
}

std::vector<BufferId> Instruction::reads() const { return operands(*this, &Op::inputs, &Conversion::from); }

std::vector<BufferId> Instruction::writes() const { return operands(*this, &Op::outputs, &Conversion::to); }

Cursor::Cursor(const Stage& stage, int turns)
    : stage_(&stage), last_turn_(turns - 1), position_(done() ? 0 : stage.passes[0].begin - 1) {
  advance();
}

void Cursor::advance() {
  while (!done()) {
    if (++position_ < stage_->passes[pass_].end) {
      if (turn() == last_turn_ || !instruction().last_turn_only) return;
    } else if (++pass_ < stage_->passes.size()) {
      position_ = stage_->passes[pass_].begin - 1;
    }
  }
}

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  auto describe = [&](BufferId id) {
    const Buffer& buffer = plan.buffers[id];
    return concat(buffer.type, ' ', buffer.layout, buffer.turn ? concat(" turn ", *buffer.turn) : "");
  };
  const Overloaded print{
      [&](const Compute& compute) {
        out << compute.op << " :";
        for (const BufferId id : compute.op.outputs) {
          if (id != kNoValue) out << ' ' << describe(id);
        }
      },
      [&](const Boxing& boxing) {
        out << name_of(boxing.kind);
        for (const auto& [from, to] : boxing.conversions) out << " %" << from << "->%" << to << ' ' << describe(to);
      },
      [&](const Wait& wait) { out << "wait " << wait.instruction; },
  };
  for (const Binding& input : plan.inputs) out << "input %" << input.buffer << " : " << describe(input.buffer) << '\n';
  for (const Stage& stage : plan.stages) {
    if (plan.stages.size() > 1) out << stage.mesh << '\n';
    for (size_t position = 0; position < stage.instructions.size(); ++position) {
      out << position << ": ";
      std::visit(print, stage.instructions[position].action);
      out << (stage.instructions[position].last_turn_only ? " in the last turn\n" : "\n");
    }
    if (plan.turns == 1) continue;
    out << "passes";
    for (const Pass& pass : stage.passes) out << ' ' << pass.begin << '-' << pass.end << '@' << pass.turn;
    out << '\n';
  }
  for (const Binding& output : plan.outputs) out << "output %" << output.buffer << '\n';
  return out;
}

}  // namespace meshwright
