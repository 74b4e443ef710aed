#include <ATen/Parallel.h>

#include <numeric>

#include "kernels/families.h"
#include "kernels/pointwise.h"

namespace meshwright {
namespace {

// Fewer tiles are not worth another thread.
constexpr int64_t kTilesPerThread = 64;

// A complex number meets real tensors only in comparisons, where it must equal nothing.
double real_of(const at::Scalar& number) {
  if (!number.isComplex()) return number.toDouble();
  return number.toComplexDouble().imag() == 0 ? number.toComplexDouble().real() : NAN;
}

// The dimensions go in the order in which the outputs store them.
Pointwise::Operands operands_of(std::span<const at::Tensor> inputs, std::span<const at::Tensor> outputs) {
  const at::Tensor& model = outputs[0];
  Ints order(model.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return model.stride(dim); });
  Pointwise::Operands operands;
  for (const int64_t dim : order) operands.shape.push_back(model.size(dim));
  for (const at::Tensor& input : inputs) {
    Ints strides;
    for (const int64_t dim : order) {
      const int64_t own = dim + input.dim() - model.dim();
      strides.push_back(own < 0 || input.size(own) == 1 ? 0 : input.stride(own));
    }
    operands.inputs.push_back({input.const_data_ptr(), static_cast<DType>(input.scalar_type()), std::move(strides)});
  }
  for (const at::Tensor& output : outputs) {
    operands.outputs.push_back({output.data_ptr(), static_cast<DType>(output.scalar_type())});
  }
  operands.simplify();
  return operands;
}

}  // namespace

Kernel fused_kernel(const KernelSpec& spec) {
  return [&op = spec.op, pointwise = Pointwise(formula_of(spec.op))](Tensors& in, Scalars scalars) {
    auto share = [&](auto all, int64_t member) { return share_of_member(op, all, member); };
    const std::span<const at::Tensor> outputs = std::span(in).subspan(op.inputs.size());
    for (int64_t member = 0; member < op.arg<int64_t>(kFusedMembers); ++member) {
      const int64_t elements = share(outputs, member)[0].numel();
      if (elements == 0) continue;
      Pointwise::Operands operands =
          operands_of(share(std::span(in).first(op.inputs.size()), member), share(outputs, member));
      for (const Arg& number : share(std::span(op.args).subspan(kFusedNumbers), member)) {
        operands.numbers.push_back(real_of(scalar_of(number, scalars)));
      }
      const int64_t tiles = (elements + Pointwise::kTile - 1) / Pointwise::kTile;
      at::parallel_for(0, tiles, kTilesPerThread, [&](int64_t begin, int64_t end) {
        pointwise.run(operands, begin * Pointwise::kTile, std::min(end * Pointwise::kTile, elements));
      });
    }
    return Tensors(outputs.begin(), outputs.end());
  };
}

}  // namespace meshwright
