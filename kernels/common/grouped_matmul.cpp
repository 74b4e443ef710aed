// The matmuls of a mixture of experts. Rows may come in any order, and are sorted by group here.
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/searchsorted.h>
#include <torch/library.h>

#include "kernels/common/allocator.h"
#include "ops/matrices.h"

namespace meshwright {
namespace {

// So many of a group's rows are gathered at once, so that they are still in the cache for their matmul.
constexpr int64_t kBlockRows = 1024;

struct Sorting {
  // `held` ascends.
  Sorting(const at::Tensor& groups, const at::Tensor& held) {
    const int64_t count = held.size(0);
    at::Tensor places = at::searchsorted(held.contiguous(), groups.contiguous()).clamp_max_(count - 1);
    is_foreign = held.index_select(0, places).ne(groups);
    std::tie(places, order) = places.masked_fill_(is_foreign, count).sort(/*stable=*/std::optional(true), /*dim=*/0);
    ends = at::searchsorted(places, at::arange(count, places.options()), /*out_int32=*/true, /*right=*/true);
  }

  // Calls `visit(place, rows, is_first)` for each block of each held group's rows. A group without rows has one.
  template <class Visit>
  void for_each_block(Visit visit) const {
    const at::Tensor here = ends.cpu();
    int64_t start = 0;
    for (int64_t place = 0; place < here.size(0); ++place) {
      const int64_t end = here.const_data_ptr<int32_t>()[place];
      for (bool is_first = true; is_first || start < end; is_first = false) {
        const int64_t length = std::min(kBlockRows, end - start);
        visit(place, order.narrow(0, std::exchange(start, start + length), length), is_first);
      }
    }
  }

  at::Tensor is_foreign;  // By row: its group is not held.
  at::Tensor order;       // The rows by the place of their group, and those last.
  at::Tensor ends;        // By place, within that order.
};

// The same memory serves every block, so that the kernel's scratch does not depend on the groups.
class Block {
 public:
  Block(const at::Tensor& model, int64_t width)
      : memory_(at::empty({std::min(kBlockRows, model.size(0)), width}, model.options())) {}

  at::Tensor rows(int64_t count) const { return memory_.narrow(0, 0, count); }
  at::Tensor gather(const at::Tensor& from, const at::Tensor& which) const {
    at::Tensor block = rows(which.size(0));
    return at::index_select_out(block, from, 0, which);
  }

 private:
  at::Tensor memory_;
};

// A GPU has one kernel for all the groups, which needs nothing on the host, but wants rows of whole 16 bytes.
bool has_one_kernel(const at::Tensor& x, std::initializer_list<int64_t> widths) {
  return !x.is_cpu() && x.scalar_type() == at::kBFloat16 && x.size(0) > 0 &&
         std::ranges::all_of(widths, [](int64_t width) { return width % 8 == 0; });
}

at::Tensor grouped_matmul(const at::Tensor& x, const at::Tensor& matrices, const at::Tensor& groups,
                          const at::Tensor& held) {
  at::Tensor result = at::empty({x.size(0), matrices.size(2)}, x.options());
  const Steering into_scratch;
  const Sorting sorting(groups, held);
  const bool lie_dense = (matrices.is_contiguous() || matrices.mT().is_contiguous()) &&
                         reinterpret_cast<uintptr_t>(matrices.const_data_ptr()) % 16 == 0;
  if (lie_dense && has_one_kernel(x, {x.size(1), result.size(1)})) {
    result.index_copy_(0, sorting.order, at::_grouped_mm(x.index_select(0, sorting.order), matrices, sorting.ends));
    return result.masked_fill_(sorting.is_foreign.unsqueeze(1), 0);
  }
  const Block from(x, x.size(1));
  const Block to(x, result.size(1));
  int64_t done = 0;
  sorting.for_each_block([&](int64_t place, const at::Tensor& rows, bool) {
    at::Tensor product = to.rows(rows.size(0));
    if (rows.size(0) > 0) result.index_copy_(0, rows, at::mm_out(product, from.gather(x, rows), matrices[place]));
    done += rows.size(0);
  });
  return result.index_fill_(0, sorting.order.slice(0, done), 0);
}

at::Tensor matmul_per_group(const at::Tensor& a, const at::Tensor& b, const at::Tensor& groups,
                            const at::Tensor& held) {
  const at::Tensor columns = a.t();
  const Sorting sorting = [&] {
    const Steering into_scratch;
    return Sorting(groups, held);
  }();
  if (has_one_kernel(b, {a.size(0), b.size(1)})) {
    std::optional<Steering> into_scratch(std::in_place);
    const at::Tensor left = columns.index_select(0, sorting.order);
    const at::Tensor right = b.index_select(0, sorting.order);
    into_scratch.reset();
    return at::_grouped_mm(left.t(), right, sorting.ends);
  }
  at::Tensor result = at::empty({held.size(0), a.size(0), b.size(1)}, a.options());
  const Steering into_scratch;
  const Block left(b, a.size(0));
  const Block right(b, b.size(1));
  sorting.for_each_block([&](int64_t place, const at::Tensor& rows, bool is_first) {
    result[place].addmm_(left.gather(columns, rows).t(), right.gather(b, rows), is_first ? 0 : 1);
  });
  return result;
}

}  // namespace

// They need not know their place, so aten_kernel serves for them.
TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def(ops::GroupedMatmul::kName, grouped_matmul);
  library.def(ops::MatmulPerGroup::kName, matmul_per_group);
}

}  // namespace meshwright
