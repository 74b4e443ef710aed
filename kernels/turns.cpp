// Values on their way into and out of a micro-batch's turn.
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/zeros.h>

#include "kernels/allocator.h"
#include "kernels/families.h"

namespace meshwright {
namespace {

// Where a turn's slice lies in the rank's piece of the whole value, along the dimension that the turns divide.
Ints positions_of(const Buffer& slice, const Buffer& whole, Seat seat) {
  const int dim = slice.turn->dim;
  Ints positions;
  for (const Run& run : positions_in(whole.piece(seat)[dim], slice.piece(seat)[dim])) {
    for (int64_t position = run.start; position < run.end(); ++position) positions.push_back(position);
  }
  return positions;
}

at::Tensor as_index(Ints& positions, const at::Tensor& indexed) {
  const Steering into_scratch;
  return at::from_blob(positions.data(), {std::ssize(positions)}, at::kLong)
      .to(indexed.device(), at::kLong, /*non_blocking=*/true);
}

}  // namespace

Kernel enter_turn_kernel(const KernelSpec& spec) {
  const Sbp state = spec.output().turn.value();
  if (state.is_partial()) {
    return [first = spec.seat.turn == 0](Tensors& in, Scalars) {
      return Tensors{first ? in[0] : at::zeros(in[0].sizes(), in[0].options())};
    };
  }
  return [dim = state.dim, positions = positions_of(spec.output(), spec.input(0), spec.seat)](
             Tensors& in, Scalars) mutable { return Tensors{in[0].index_select(dim, as_index(positions, in[0]))}; };
}

Kernel leave_turn_kernel(const KernelSpec& spec) {
  if (spec.op.inputs.size() == 2) return accumulating_matmul_kernel(spec);
  const Sbp state = spec.input(0).turn.value();
  if (state.is_partial()) {
    return [reduction = state.reduction](Tensors& in, Scalars) -> Tensors {
      if (!in[1].defined()) return {in[0].clone(at::MemoryFormat::Contiguous)};
      if (reduction == Reduction::kSum) return {in[1].add_(in[0])};
      return {reduction == Reduction::kMax ? at::maximum(in[1], in[0]) : at::minimum(in[1], in[0])};
    };
  }
  return [dim = state.dim, shape = spec.output_shape(),
          positions = positions_of(spec.input(0), spec.output(), spec.seat)](Tensors& in, Scalars) mutable {
    const at::Tensor whole = in[1].defined() ? in[1] : at::empty(shape, in[0].options());
    return Tensors{whole.index_copy_(dim, as_index(positions, whole), in[0])};
  };
}

}  // namespace meshwright
