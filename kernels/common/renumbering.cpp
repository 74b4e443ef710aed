#include "kernels/common/renumbering.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>

#include "kernels/common/allocator.h"

namespace meshwright {

Renumbering::Renumbering(const Buffer& buffer, int dim, Seat seat)
    : size_(buffer.type.shape[dim]), held_(buffer.piece(seat)[dim]), positions_({0}) {
  for (const Run& run : held_) positions_.push_back(positions_.back() + run.length);
}

at::Tensor Renumbering::operator()(const at::Tensor& indices, std::optional<int64_t> ignored) const {
  const Steering into_scratch;
  if (!indices.is_cpu()) return on_gpu(indices.to(at::kLong), ignored);
  at::Tensor result = at::empty(indices.sizes(), at::kLong).copy_(indices);
  for (int64_t& index : std::span(result.data_ptr<int64_t>(), result.numel())) {
    TORCH_CHECK_INDEX(index == ignored || (index >= 0 && index < size_), "index out of range in self: it is ", index,
                      ", and the size is ", size_);
    const auto run = std::ranges::upper_bound(held_, index, {}, &Run::end);
    const bool is_here = index != ignored && run != held_.end() && run->start <= index;
    index = is_here ? positions_[run - held_.begin()] + index - run->start : kElsewhere;
  }
  return result;
}

at::Tensor Renumbering::on_gpu(const at::Tensor& indices, std::optional<int64_t> ignored) const {
  const at::Tensor counts = ignored ? indices.ne(*ignored) : at::ones_like(indices, at::kBool);
  auto within = [&](Run run) { return indices.ge(run.start).logical_and_(indices.lt(run.end())).logical_and_(counts); };
  at::_assert_async(within({0, size_}).eq(counts).all(), "an index is out of range");
  at::Tensor result = at::full_like(indices, kElsewhere);
  for (size_t run = 0; run < held_.size(); ++run) {
    result = at::where(within(held_[run]), indices.add(positions_[run] - held_[run].start), result);
  }
  return result;
}

// Adding a negative zero changes no number. Those are spread over the rows, so that a GPU's atomics do not queue up.
void add_renumbered_rows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& terms,
                         const at::Scalar& factor) {
  const Steering into_scratch;
  const at::Tensor is_absent = rows.eq(Renumbering::kElsewhere);
  const at::Tensor anywhere = at::arange(rows.numel(), rows.options()).remainder_(table.size(0));
  table.index_add_(0, at::where(is_absent, anywhere, rows), terms.masked_fill(is_absent.unsqueeze(1), -0.0), factor);
}

Shape shape_of_rows(const at::Tensor& table, const at::Tensor& ids) {
  Shape shape = ids.sizes().vec();
  shape.push_back(table.size(1));
  return shape;
}

}  // namespace meshwright
