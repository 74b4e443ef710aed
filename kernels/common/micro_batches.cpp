// Values on their way into and out of a micro-batch.
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/zeros.h>

#include "kernels/common/allocator.h"
#include "kernels/common/table.h"
#include "ops/micro_batches.h"

namespace meshwright {
namespace {

// Where a micro-batch's slice lies in the rank's piece of the whole value, along the dimension that the micro-batches
// divide.
Ints positions_of(const Buffer& slice, const Buffer& whole, Seat seat) {
  const int dim = slice.micro_batch->dim;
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

Kernel enter_micro_batch_kernel(const KernelSpec& spec) {
  const Sbp state = spec.output().micro_batch.value();
  if (state.is_partial()) {
    return [first = spec.seat.micro_batch == 0](Tensors& in, Scalars) {
      return Tensors{first ? in[0] : at::zeros(in[0].sizes(), in[0].options())};
    };
  }
  return [dim = state.dim, positions = positions_of(spec.output(), spec.input(0), spec.seat)](
             Tensors& in, Scalars) mutable { return Tensors{in[0].index_select(dim, as_index(positions, in[0]))}; };
}

// Its last input is its own result of the micro-batch before, which is absent in the first.
Kernel leave_micro_batch_kernel(const KernelSpec& spec) {
  const Sbp state = spec.input(0).micro_batch.value();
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

Kernel accumulating_matmul_kernel(const KernelSpec& spec) {
  return [transposed = ops::AccumulateMatmul{{spec.op}}.transposed()](Tensors& in, Scalars) -> Tensors {
    const at::Tensor a = transposed ? in[1].t() : in[0];
    const at::Tensor b = transposed ? in[0].t() : in[1];
    return {in[2].defined() ? in[2].addmm_(a, b) : a.mm(b)};
  };
}

}  // namespace

void add_micro_batch_kernels(KernelTable& table) {
  table[ops::EnterMicroBatch::kName] = enter_micro_batch_kernel;
  table[ops::LeaveMicroBatch::kName] = leave_micro_batch_kernel;
  table[ops::AccumulateMatmul::kName] = accumulating_matmul_kernel;
}

}  // namespace meshwright
