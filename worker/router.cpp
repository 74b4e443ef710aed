#include "worker/router.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>

#include "kernels/common/allocator.h"

namespace meshwright {
namespace {

at::Tensor rows_of(const at::Tensor& tensor, Run run) { return tensor.narrow(0, run.start, run.length); }

at::Tensor with_rows(const at::Tensor& model, int64_t rows) {
  Shape shape = model.sizes().vec();
  shape[0] = rows;
  return at::empty(shape, model.options());
}

}  // namespace

Router::Router(const KernelSpec& spec, int axis, Queues& queues)
    : view_{{spec.op}},
      queues_(queues),
      place_(spec.output().mesh.coordinate(spec.seat.rank, axis)),
      capacity_(ops::Grouped::capacity(spec.input(ops::Grouped::kGroups).largest_shape(spec.seat.micro_batches)[0])),
      result_shape_(spec.output_shape()) {
  const Buffer& held = spec.input(ops::Grouped::kHeld);
  const int places = held.mesh.axes[axis];
  owners_.assign(held.type.shape[0] + 1, places);
  for (int place = 0; place < places; ++place) {
    const int rank = ranks_.emplace_back(spec.seat.rank + (place - place_) * held.mesh.stride(axis));
    const Region piece = held.piece({rank, spec.seat.micro_batch, spec.seat.micro_batches});
    for (const Run& run : piece[0]) std::fill_n(owners_.begin() + run.start, run.length, place);
  }
}

std::shared_ptr<const Route> Router::widest_route() const {
  std::vector<Route::Message> messages;
  for (const int rank : ranks_) messages.push_back({0, rank, {0, 1}});
  return std::make_shared<const Route>(Boxing::kActivationLane, messages, messages);
}

void Router::exchange(const Tensors& sources, const std::vector<Run>& sent, const Tensors& results,
                      const std::vector<Run>& received) {
  Route::Memory memory;
  std::vector<Route::Message> outgoing;
  std::vector<Route::Message> incoming;
  for (size_t index = 0; index < sources.size(); ++index) {
    const at::Tensor& source = sources[index];
    memory.sources.push_back(static_cast<const std::byte*>(source.const_data_ptr()));
    memory.results.push_back(static_cast<std::byte*>(results[index].data_ptr()));
    const int64_t width = product(source.sizes().slice(1).vec()) * source.element_size();
    for (int place = 0; place < std::ssize(ranks_); ++place) {
      if (place == place_) continue;
      outgoing.push_back({index, ranks_[place], {sent[place].start * width, sent[place].length * width}});
      incoming.push_back({index, ranks_[place], {received[place].start * width, received[place].length * width}});
    }
    rows_of(results[index], received[place_]).copy_(rows_of(source, sent[place_]));
  }
  const auto route = std::make_shared<const Route>(Boxing::kActivationLane, outgoing, incoming);
  figures_.sent_bytes += static_cast<int64_t>(route->sent_bytes());
  queues_.wait(queues_.submit({route, std::move(memory)}, false));
}

// `ends` says where each owner's rows end among this rank's. An owner takes all ranks' rows for it, one rank's after
// another's, and each round has the next so many of those.
std::vector<Router::Round> Router::agree_on_rounds(const at::Tensor& ends) {
  const auto places = std::ssize(ranks_);
  std::vector<Run> each;
  for (int64_t place = 0; place < places; ++place) each.push_back({place, 1});
  at::Tensor all = at::empty({places, places}, ends.options());
  exchange({ends.unsqueeze(0)}, std::vector(places, Run{0, 1}), {all}, each);
  all = all.cpu();
  const auto ends_at = all.accessor<int64_t, 2>();

  std::vector<Round> rounds;
  for (int64_t owner = 0; owner < places; ++owner) {
    int64_t queued = 0;
    for (int64_t sender = 0; sender < places; ++sender) {
      for (int64_t row = owner == 0 ? 0 : ends_at[sender][owner - 1]; row < ends_at[sender][owner];) {
        if (queued / capacity_ == std::ssize(rounds))
          rounds.push_back({std::vector<Run>(places), std::vector<Run>(places)});
        Round& round = rounds[queued / capacity_];
        const int64_t length = std::min(ends_at[sender][owner] - row, capacity_ - queued % capacity_);
        if (sender == place_) round.own[owner] = {row, length};
        if (owner == place_) round.taken[sender] = {queued % capacity_, length};
        row += length;
        queued += length;
      }
    }
  }
  return rounds;
}

Tensors Router::run(const Kernel& kernel, const Tensors& inputs, Scalars scalars) {
  figures_ = {};
  // The sum of the first round is made in the result's place.
  at::Tensor result = view_.sums_rows() ? at::Tensor() : at::empty(result_shape_, inputs[0].options());
  std::optional<Steering> into_scratch(std::in_place);
  const at::Tensor& groups = inputs[ops::Grouped::kGroups];
  const at::Tensor table = at::from_blob(owners_.data(), {std::ssize(owners_)}, at::kLong).to(groups.device());
  const auto [owners, order] =
      table.index_select(0, groups.clamp(0, std::ssize(owners_) - 1)).sort(/*stable=*/std::optional(true), /*dim=*/0);
  const at::Tensor ends =
      at::searchsorted(owners, at::arange(std::ssize(ranks_), owners.options()), false, /*right=*/true);

  Tensors sorted;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (const std::optional<int> dim = view_.row_dim(index))
      sorted.push_back(inputs[index].transpose(0, *dim).index_select(0, order).contiguous());
  }
  int64_t returned = 0;
  const at::Tensor back = view_.sums_rows() ? at::Tensor() : with_rows(result, order.size(0));
  for (const Round& round : agree_on_rounds(ends)) {
    const int64_t rows = std::ranges::max(round.taken, {}, &Run::end).end();
    Tensors taken;
    for (const at::Tensor& each : sorted) taken.push_back(with_rows(each, rows));
    exchange(sorted, round.own, taken, round.taken);
    figures_.rows += rows;

    Tensors operands = inputs;
    for (size_t index = 0, next = 0; index < operands.size(); ++index) {
      if (const std::optional<int> dim = view_.row_dim(index)) operands[index] = taken[next++].transpose(0, *dim);
    }
    if (!view_.sums_rows()) {
      exchange({rows > 0 ? kernel(operands, scalars).at(0) : with_rows(result, 0)}, round.taken, {back}, round.own);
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
