#include "ir/plan.h"

#include <algorithm>
#include <array>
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

// The first rank and the first turn have the most of each factor. Where two factors overlap, any seat may have the most
// of what they have in common, which is no more than of either.
Shape Buffer::largest_shape(int turns) const {
  Shape shape = type.shape;
  std::array<std::pair<Sbp, int64_t>, kMostAxes + 1> shares;
  auto end = shares.begin();
  auto deal = [&](const Sbp& state, int takers) {
    if (!state.is_split()) return;
    const auto share = std::find_if(shares.begin(), end, [&](const auto& each) { return each.first == state; });
    if (share == end) *end++ = {state, state.extent};
    share->second = share_of(share->second, takers, 0).length;
  };
  for (size_t axis = 0; axis < layout.size(); ++axis) deal(layout[axis], mesh.axes.at(axis));
  if (turn) deal(*turn, turns);
  for (auto share = shares.begin(); share != end; ++share) {
    const auto& [state, held] = *share;
    int64_t& size = shape[state.dim];
    auto overlaps = [&](const auto& other) { return !compatible(other.first, share->first); };
    size = std::any_of(shares.begin(), end, overlaps) ? std::min(size, type.shape[state.dim] / state.extent * held)
                                                      : (size + state.extent - 1) / state.extent * held;
  }
  return shape;
}

Compute::Share Compute::share(Seat seat) const {
  const Shape& whole = loops.type.shape;
  const Shape local = loops.local_shape(seat);
  // The product of many factors, as a long cat has, can overflow to zero.
  Share own{op, std::ranges::count(local, 0) > 0, flops};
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
