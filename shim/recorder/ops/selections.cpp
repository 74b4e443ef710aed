// Selection by a mask. Only the number of its true elements is read, and the rest are ops of fixed shapes, which split.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/nonzero_static.h>

#include "shim/recorder/device/recorder.h"
#include "shim/recorder/ops/record_op.h"
#include "shim/recorder/ops/registration.h"

namespace meshwright {
namespace {

using at::Tensor;

Tensor positions_of_nonzero(const Tensor& self) {
  const Tensor mask = self.scalar_type() == at::kBool ? self : self.ne(0);
  const Recorder::ReadingShape reading;
  const int64_t count = mask.numel() == 0 ? 0 : mask.sum().item<int64_t>();
  if (count == 0 || self.dim() == 0) return at::empty({count, self.dim()}, self.options().dtype(at::kLong));
  return at::nonzero_static(mask, count).mT().contiguous().mT();
}

Tensor select_by_indices(const Tensor& self, const c10::List<std::optional<Tensor>>& indices) {
  c10::List<std::optional<Tensor>> positions;
  for (const std::optional<Tensor> index : indices) {
    if (!index || !index->defined() || (index->scalar_type() != at::kBool && index->scalar_type() != at::kByte)) {
      positions.push_back(index);
      continue;
    }
    const auto first = static_cast<int64_t>(positions.size());
    TORCH_CHECK_INDEX(first + index->dim() <= self.dim(), "too many indices for tensor of dimension ", self.dim());
    for (int64_t dim = 0; dim < index->dim(); ++dim) {
      TORCH_CHECK_INDEX(index->size(dim) == self.size(first + dim), "The shape of the mask ", index->sizes(),
                        " at index ", dim, " does not match the shape of the indexed tensor ", self.sizes(),
                        " at index ", first + dim);
    }
    for (const Tensor& along : index->nonzero().unbind(1)) positions.push_back(along);
  }
  static const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::index", "Tensor");
  return record(op, {self, positions});
}

Tensor select_by_mask(const Tensor& self, const Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_select: expected BoolTensor for mask");
  const std::vector<int64_t> sizes = at::infer_size(at::infer_size(self.sizes(), mask.sizes()), {1});
  return select_by_indices(self.expand(sizes), c10::List<std::optional<Tensor>>({mask.expand(sizes)}));
}

}  // namespace

void register_selections(torch::Library& kernels) {
  kernels.impl("nonzero", positions_of_nonzero);
  kernels.impl("index.Tensor", select_by_indices);
  kernels.impl("masked_select", select_by_mask);
}

}  // namespace meshwright
