#include "ir/plan.h"

#include <algorithm>
#include <array>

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
  return micro_batch && micro_batch->is_split()
             ? intersect(held, micro_batch_of(type.shape, *micro_batch, seat.micro_batch, seat.micro_batches))
             : held;
}

// The first rank and the first micro-batch have the most of each factor. Where two factors overlap, any seat may have
// the most of what they have in common, which is no more than of either.
Shape Buffer::largest_shape(int micro_batches) const {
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
  if (micro_batch) deal(*micro_batch, micro_batches);
  for (auto share = shares.begin(); share != end; ++share) {
    const auto& [state, held] = *share;
    int64_t& size = shape[state.dim];
    auto overlaps = [&](const auto& other) { return !compatible(other.first, share->first); };
    size = std::any_of(shares.begin(), end, overlaps) ? std::min(size, type.shape[state.dim] / state.extent * held)
                                                      : (size + state.extent - 1) / state.extent * held;
  }
  return shape;
}

void FullestRank::add(int sole_rank, int64_t bytes) {
  if (sole_rank < 0) return void(shared_ += bytes);
  most_ = std::max(most_, by_rank_[sole_rank] += bytes);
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

Cursor::Cursor(const Stage& stage, int micro_batches)
    : stage_(&stage), last_micro_batch_(micro_batches - 1), position_(done() ? 0 : stage.passes[0].begin - 1) {
  advance();
}

void Cursor::advance() {
  while (!done()) {
    if (++position_ < stage_->passes[pass_].end) {
      if (micro_batch() == last_micro_batch_ || !instruction().last_micro_batch_only) return;
    } else if (++pass_ < stage_->passes.size()) {
      position_ = stage_->passes[pass_].begin - 1;
    }
  }
}

}  // namespace meshwright
