#include "worker/routing/group_router.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>

#include "kernels/common/allocator.h"

namespace meshwright {

GroupRouter::GroupRouter(const KernelSpec& spec, int axis, Queues& queues)
    : Router(spec, axis, queues), view_{{spec.op}}, result_shape_(spec.output_shape()) {
  const Buffer& held = spec.input(ops::Grouped::kHeld);
  owners_.assign(held.type.shape[0] + 1, std::ssize(ranks()));
  for (int place = 0; place < std::ssize(ranks()); ++place) {
    const Region piece = held.piece({ranks()[place], spec.seat.micro_batch, spec.seat.micro_batches});
    for (const Run& run : piece[0]) std::fill_n(owners_.begin() + run.start, run.length, place);
  }
}

Tensors GroupRouter::run(const Kernel& kernel, Tensors& inputs, Scalars scalars) {
  // The sum of the first round is made in the result's place.
  at::Tensor result = view_.sums_rows() ? at::Tensor() : at::empty(result_shape_, inputs[0].options());
  std::optional<Steering> into_scratch(std::in_place);
  const at::Tensor& groups = inputs[ops::Grouped::kGroups];
  const at::Tensor table = at::from_blob(owners_.data(), {std::ssize(owners_)}, at::kLong).to(groups.device());
  const auto [owners, order] =
      table.index_select(0, groups.clamp(0, std::ssize(owners_) - 1)).sort(/*stable=*/std::optional(true), /*dim=*/0);
  const at::Tensor ends =
      at::searchsorted(owners, at::arange(std::ssize(ranks()), owners.options()), false, /*right=*/true);

  Tensors sorted;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (const std::optional<int> dim = view_.row_dim(index))
      sorted.push_back(inputs[index].transpose(0, *dim).index_select(0, order).contiguous());
  }
  int64_t returned = 0;
  const at::Tensor back = view_.sums_rows() ? at::Tensor() : with_rows(result, order.size(0));
  for (const Round& round : agree_on_rounds(ends)) {
    const Tensors taken = deliver(sorted, round);
    const int64_t rows = taken[0].size(0);
    Tensors operands = inputs;
    for (size_t index = 0, next = 0; index < operands.size(); ++index) {
      if (const std::optional<int> dim = view_.row_dim(index)) operands[index] = taken[next++].transpose(0, *dim);
    }
    if (!view_.sums_rows()) {
      send_back(rows > 0 ? kernel(operands, scalars).at(0) : with_rows(result, 0), round, back);
      for (const Run& run : round.own) returned += run.length;
    } else if (rows > 0 && result.defined()) {
      result.add_(kernel(operands, scalars).at(0));
    } else if (rows > 0) {
      into_scratch.reset();
      result = kernel(operands, scalars).at(0);
      into_scratch.emplace();
    }
  }
  if (!view_.sums_rows()) {
    back.slice(0, returned).zero_();
    return {result.index_copy_(0, order, back)};
  }
  into_scratch.reset();
  return {result.defined() ? result : at::zeros(result_shape_, inputs[0].options())};
}

}  // namespace meshwright
