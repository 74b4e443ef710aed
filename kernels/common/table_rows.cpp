// Reads and updates the listed rows of a table, of which a rank may hold only a part.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones_like.h>
#include <torch/library.h>

#include "kernels/common/renumbering.h"
#include "kernels/common/table.h"
#include "ops/indexing.h"

namespace meshwright {
namespace {

Kernel lookup_kernel(const KernelSpec& spec) {
  const Renumbering renumber(spec.input(0), 0, spec.seat);
  const auto gap = ops::is<ops::TakeListedRows>(spec.op) ? std::optional(renumber.size()) : std::nullopt;
  if (renumber.changes_nothing() && !gap) return aten_kernel(spec.op, spec.target);
  return [renumber, gap](Tensors& in, Scalars) {
    const at::Tensor rows = renumber(in[1], gap).reshape(-1);
    const at::Tensor is_absent = rows.eq(Renumbering::kElsewhere).unsqueeze(1);
    return Tensors{
        in[0].index_select(0, rows.clamp_min(0)).masked_fill_(is_absent, 0).view(shape_of_rows(in[0], in[1]))};
  };
}

Kernel add_rows_kernel(const KernelSpec& spec) {
  return [renumber = Renumbering(spec.input(0), 0, spec.seat)](Tensors& in, Scalars) {
    const at::Tensor table = writable(std::move(in[0]));
    add_renumbered_rows(table, renumber(in[1], renumber.size()), in[2], 1);
    return Tensors{table};
  };
}

std::tuple<at::Tensor, at::Tensor> distinct_ids(const at::Tensor& ids, int64_t rows) {
  const int64_t count = std::min(ids.numel(), rows);
  const auto [sorted, order] = ids.sort();
  const at::Tensor is_new = at::ones_like(sorted);
  is_new.slice(0, 1).copy_(sorted.slice(0, 1).ne(sorted.slice(0, 0, -1)));
  const at::Tensor places = is_new.cumsum(0).sub_(1).masked_fill_(sorted.eq(rows), count);
  return {at::full({count + 1}, rows, ids.options()).scatter_(0, places, sorted).narrow(0, 0, count),
          at::empty_like(ids).scatter_(0, order, places)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(meshwright, library) { library.def(ops::Distinct::kName, distinct_ids); }

void add_table_row_kernels(KernelTable& table) {
  table[ops::Embedding::kName] = table[ops::TakeListedRows::kName] = lookup_kernel;
  table[ops::AddListedRows::kName] = add_rows_kernel;
}

}  // namespace meshwright
