// The matmuls of a mixture of experts.
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "ops/matrices.h"

namespace meshwright {
namespace {

// Calls `visit(place, start, length)` for each run of rows of one group, if that group has a place in `held`.
template <class Visit>
void for_each_run_of_rows(const at::Tensor& groups, const at::Tensor& held, Visit visit) {
  const at::Tensor groups_here = groups.cpu();
  const at::Tensor held_here = held.cpu();
  const auto of_row = groups_here.accessor<int64_t, 1>();
  const auto at_place = held_here.accessor<int64_t, 1>();
  for (int64_t start = 0, end = 0; start < of_row.size(0); start = end) {
    while (end < of_row.size(0) && of_row[end] == of_row[start]) ++end;
    for (int64_t place = 0; place < at_place.size(0); ++place) {
      if (at_place[place] == of_row[start]) visit(place, start, end - start);
    }
  }
}

at::Tensor grouped_matmul(const at::Tensor& x, const at::Tensor& matrices, const at::Tensor& groups,
                          const at::Tensor& held) {
  at::Tensor result = at::zeros({x.size(0), matrices.size(2)}, x.options());
  for_each_run_of_rows(groups, held, [&](int64_t place, int64_t start, int64_t length) {
    result.narrow(0, start, length).addmm_(x.narrow(0, start, length), matrices[place]);
  });
  return result;
}

at::Tensor matmul_per_group(const at::Tensor& a, const at::Tensor& b, const at::Tensor& groups,
                            const at::Tensor& held) {
  at::Tensor result = at::zeros({held.size(0), a.size(0), b.size(1)}, a.options());
  for_each_run_of_rows(groups, held, [&](int64_t place, int64_t start, int64_t length) {
    result[place].addmm_(a.narrow(1, start, length), b.narrow(0, start, length));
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
