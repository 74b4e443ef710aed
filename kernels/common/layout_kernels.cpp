#include <ATen/ops/empty.h>

#include "kernels/common/table.h"
#include "ops/layouts.h"

namespace meshwright {
namespace {

at::Tensor slice_of(const at::Tensor& tensor, const ops::Slice& slice, at::IntArrayRef part) {
  return tensor.slice(slice.dim(), slice.start(), slice.start() + part[slice.dim()] * slice.step(), slice.step());
}

at::Tensor strided_view(const at::Tensor& flat, const ops::Strided& view, at::IntArrayRef shape) {
  return flat.as_strided(shape, view.strides(), flat.storage_offset() + view.offset());
}

at::Tensor bitcast(const at::Tensor& flat, at::ScalarType dtype, const Shape& shape) {
  at::Tensor result = at::empty(shape, flat.options().dtype(dtype));
  const auto common = static_cast<int64_t>(std::min(result.nbytes(), flat.nbytes()));
  auto bytes = [&](const at::Tensor& dense) {
    return dense.as_strided(dense.numel(), 1).view(at::kByte).narrow(0, 0, common);
  };
  bytes(result).copy_(bytes(row_major(flat)));
  return result;
}

struct Making {
  const Op& op;
  Shape shape;
  at::ScalarType dtype;
};

}  // namespace

void add_layout_kernels(KernelTable& table) {
  using M = const Making;
  auto add = [&](const char* name, at::Tensor (*compute)(M&, Tensors&)) {
    table[name] = [compute](const KernelSpec& spec) -> Kernel {
      return [compute, making = Making{spec.op, spec.output_shape(), spec.output_dtype()}](Tensors& in, Scalars) {
        return Tensors{compute(making, in)};
      };
    };
  };
  add(ops::Reshape::kName, [](M& m, Tensors& in) { return in[0].reshape(m.shape); });
  add(ops::Permute::kName, [](M& m, Tensors& in) { return in[0].permute(ops::Permute{{m.op}}.order()); });
  add(ops::Expand::kName, [](M& m, Tensors& in) { return in[0].expand(m.shape); });
  add(ops::Pin::kName, [](M&, Tensors& in) { return in[0]; });
  add(ops::Copy::kName, [](M&, Tensors& in) { return in[0].clone(at::MemoryFormat::Contiguous); });
  add(ops::Cast::kName, [](M& m, Tensors& in) { return in[0].to(m.dtype); });
  add(ops::Bitcast::kName, [](M& m, Tensors& in) { return bitcast(in[0], m.dtype, m.shape); });
  add(ops::Slice::kName, [](M& m, Tensors& in) { return slice_of(in[0], {{m.op}}, m.shape); });
  add(ops::Strided::kName, [](M& m, Tensors& in) { return strided_view(row_major(in[0]), {{m.op}}, m.shape); });
  add(ops::Append::kName, [](M& m, Tensors& in) {
    const int64_t dim = ops::Append{{m.op}}.dim();
    at::Tensor result = in[0].as_strided(m.shape, in[0].strides());
    result.narrow(dim, in[0].size(dim), in[1].size(dim)).copy_(in[1]);
    return result;
  });
  add(ops::SliceScatter::kName, [](M& m, Tensors& in) {
    at::Tensor result = writable(std::move(in[0]));
    slice_of(result, ops::SliceScatter{{m.op}}.slice(), in[1].sizes()).copy_(in[1]);
    return result;
  });
  add(ops::StridedScatter::kName, [](M& m, Tensors& in) {
    at::Tensor result = writable(std::move(in[0]));
    strided_view(result, ops::StridedScatter{{m.op}}.view(), in[1].sizes()).copy_(in[1]);
    return result;
  });
}

}  // namespace meshwright
