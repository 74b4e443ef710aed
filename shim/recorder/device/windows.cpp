#include "shim/recorder/device/windows.h"

#include <ATen/TensorUtils.h>
#include <ATen/ops/arange.h>

#include "shim/recorder/device/storage.h"

namespace meshwright {
namespace {

// An activation that a read has kept is the input of one more run, and must stay a view.
constexpr int64_t kLeastRuns = 2;
constexpr size_t kLeastWindows = 4;

bool is_reshaped(const at::Tensor& tensor, const Shape& sizes, const Ints& strides) {
  const auto reshaped = at::detail::computeStride(sizes, strides, tensor.sizes());
  for (int64_t dim = 0; reshaped && dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != (*reshaped)[dim]) return false;
  }
  return reshaped.has_value();
}

}  // namespace

bool may_be_window(const at::Tensor& tensor) {
  if (tensor.storage_offset() == 0 || tensor.nbytes() * kLeastWindows > tensor.storage().nbytes()) return false;
  const ValuePtr& value = cell_of(tensor).value();
  return value && !value->weight && value->runs >= kLeastRuns && tensor.numel() > 0;
}

at::Tensor cut_window(const at::Tensor& tensor) {
  if (!may_be_window(tensor)) return tensor;
  const Geometry& base = *cell_of(tensor).base();
  for (int64_t dim = 0; dim < std::ssize(base.sizes) && base.dtype == dtype_of(tensor.scalar_type()); ++dim) {
    const int64_t row = product(base.sizes) / base.sizes[dim];
    if (base.sizes[dim] == 1 || tensor.storage_offset() % base.strides[dim] != 0 || tensor.numel() % row != 0) continue;
    const int64_t start = tensor.storage_offset() / base.strides[dim];
    Shape sizes = base.sizes;
    sizes[dim] = tensor.numel() / row;
    if (start + sizes[dim] > base.sizes[dim] || !is_reshaped(tensor, sizes, base.strides)) continue;
    const at::Tensor rows = at::arange(sizes[dim], tensor.options().dtype(at::kLong)).add_(start);
    return tensor_over(tensor.storage(), base).index_select(dim, rows).reshape(tensor.sizes());
  }
  return tensor;
}

}  // namespace meshwright
