#include <ATen/ops/empty.h>

#include "ir/ops.h"
#include "kernels/families.h"

namespace meshwright {
namespace {

// For an op whose arguments from `first` on are dim, start and step.
at::Tensor slice_of(const at::Tensor& tensor, const Op& op, size_t first, at::IntArrayRef part) {
  const int64_t dim = op.arg<int64_t>(first);
  const int64_t start = op.arg<int64_t>(first + 1);
  const int64_t step = op.arg<int64_t>(first + 2);
  return tensor.slice(dim, start, start + part[dim] * step, step);
}

// For an op whose arguments from `first` on are strides and offset.
at::Tensor strided_view(const at::Tensor& flat, const Op& op, size_t first, at::IntArrayRef shape) {
  return flat.as_strided(shape, op.arg<Ints>(first), flat.storage_offset() + op.arg<int64_t>(first + 1));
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

}  // namespace

Kernel layout_kernel(const KernelSpec& spec) {
  const Op& op = spec.op;
  if (!op.name.starts_with("meshwright::")) return nullptr;
  const Shape shape = spec.output_shape();
  const at::ScalarType dtype = spec.output_dtype();
  auto single = [](auto compute) -> Kernel {
    return [compute](Tensors& inputs, Scalars) { return Tensors{compute(inputs)}; };
  };

  if (op.name == ops::kReshape) return single([=](Tensors& in) { return in[0].reshape(shape); });
  if (op.name == ops::kPermute) return single([&op](Tensors& in) { return in[0].permute(op.arg<Ints>(1)); });
  if (op.name == ops::kExpand) return single([=](Tensors& in) { return in[0].expand(shape); });
  if (op.name == ops::kPin) return single([](Tensors& in) { return in[0]; });
  if (op.name == ops::kCopy) return single([](Tensors& in) { return in[0].clone(at::MemoryFormat::Contiguous); });
  if (op.name == ops::kCast) return single([=](Tensors& in) { return in[0].to(dtype); });
  if (op.name == ops::kBitcast) return single([=](Tensors& in) { return bitcast(in[0], dtype, shape); });
  if (op.name == ops::kSlice) return single([&op, shape](Tensors& in) { return slice_of(in[0], op, 1, shape); });
  if (op.name == ops::kStrided) {
    return single([&op, shape](Tensors& in) { return strided_view(row_major(in[0]), op, 1, shape); });
  }
  if (op.name == ops::kSliceScatter) {
    return single([&op](Tensors& in) {
      at::Tensor result = writable(std::move(in[0]));
      slice_of(result, op, 2, in[1].sizes()).copy_(in[1]);
      return result;
    });
  }
  if (op.name == ops::kStridedScatter) {
    return single([&op](Tensors& in) {
      at::Tensor result = writable(std::move(in[0]));
      strided_view(result, op, 2, in[1].sizes()).copy_(in[1]);
      return result;
    });
  }
  if (op.name == ops::kFull) {
    return [&op, shape, options = spec.target.options(dtype)](Tensors&, Scalars scalars) {
      return Tensors{at::empty(shape, options).fill_(scalar_of(op.args.at(0), scalars))};
    };
  }
  return nullptr;
}

}  // namespace meshwright
