#include "worker/routing/id_router.h"

#include <ATen/ops/_unique.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/searchsorted.h>

#include "kernels/common/allocator.h"

namespace meshwright {

using ops::RowAccess;

IdRouter::IdRouter(const KernelSpec& spec, int axis, Queues& queues)
    : Router(spec, axis, queues),
      access_{{spec.op}},
      is_offloaded_(spec.input(RowAccess::kTable).offloaded),
      whole_({spec.input(RowAccess::kTable).type}, 0, spec.seat) {
  for (const int rank : ranks()) last_rows_.push_back(spec.input(RowAccess::kTable).piece({rank})[0].at(0).end() - 1);
}

IdRouter::Distinct IdRouter::find_distinct(const at::Tensor& ids) {
  const auto gap = ops::is<ops::Embedding>(access_.op) ? std::nullopt : std::optional(whole_.size());
  const at::Tensor checked = whole_(ids, gap).view(-1);
  const auto [each_once, places] =
      at::_unique(checked.masked_fill_(checked.eq(Renumbering::kElsewhere), whole_.size()), true, true);
  const at::Tensor last = at::from_blob(last_rows_.data(), {std::ssize(last_rows_)}, at::kLong).to(ids.device());
  return {each_once, places, at::searchsorted(each_once, last, false, /*right=*/true)};
}

Tensors IdRouter::run(const Kernel& kernel, Tensors& inputs, Scalars scalars) {
  return {access_.adds() ? add(kernel, inputs, scalars) : look_up(kernel, inputs, scalars)};
}

at::Tensor IdRouter::look_up(const Kernel& kernel, Tensors& inputs, Scalars scalars) {
  const at::Tensor& table = inputs[RowAccess::kTable];
  const at::Tensor& ids = inputs[RowAccess::kIds];
  at::Tensor result = at::empty(shape_of_rows(table, ids), ids.options().dtype(table.dtype()));
  const Steering into_scratch;
  const Distinct distinct = find_distinct(ids);
  at::Tensor rows = result.view({-1, table.size(1)});
  const at::Tensor found = with_rows(rows, distinct.ids.numel());
  int64_t returned = 0;
  for (const Round& round : agree_on_rounds(distinct.ends)) {
    Tensors operands = {table, deliver({distinct.ids}, round)[0]};
    send_back(operands.back().numel() > 0 ? kernel(operands, scalars).at(0) : with_rows(rows, 0), round, found);
    for (const Run& run : round.own) returned += run.length;
  }
  found.slice(0, returned).zero_();
  at::index_select_out(rows, found, 0, distinct.places);
  return result;
}

at::Tensor IdRouter::add(const Kernel& kernel, Tensors& inputs, Scalars scalars) {
  at::Tensor table = std::move(inputs[RowAccess::kTable]);
  if (!is_offloaded_) table = writable(std::move(table));
  const Steering into_scratch;
  const Distinct distinct = find_distinct(inputs[RowAccess::kIds]);
  const at::Tensor& terms = inputs[ops::AddListedRows::kRows];
  const at::Tensor sums = with_rows(terms, distinct.ids.numel()).zero_().index_add_(0, distinct.places, terms);
  std::vector<Round> rounds = agree_on_rounds(distinct.ends);
  // The kernel also makes the table's new version, which an offloaded one needs whether or not it changes.
  if (rounds.empty()) rounds.push_back({std::vector<Run>(ranks().size()), std::vector<Run>(ranks().size())});
  for (const Round& round : rounds) {
    Tensors operands = deliver({distinct.ids, sums}, round);
    operands.insert(operands.begin(), std::move(table));
    table = std::move(kernel(operands, scalars).at(0));
  }
  return table;
}

}  // namespace meshwright
