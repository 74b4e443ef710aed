#include "kernels/fused.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <numeric>

#include "kernels/families.h"

namespace meshwright {
namespace {

// Fewer tiles are not worth another thread.
constexpr int64_t kTilesPerThread = 64;

// A complex number meets real tensors only in comparisons, where it must equal nothing.
double real_of(const at::Scalar& number) {
  if (!number.isComplex()) return number.toDouble();
  return number.toComplexDouble().imag() == 0 ? number.toComplexDouble().real() : NAN;
}

void run_member(const Pointwise& pointwise, std::span<const at::Tensor> inputs, std::span<const at::Tensor> outputs,
                std::vector<double> numbers) {
  const at::Tensor& model = outputs[0];
  const int64_t elements = model.numel();
  if (elements == 0) return;
  Pointwise::Operands operands = walk_of(inputs, model.sizes(), order_of(model));
  for (const at::Tensor& output : outputs) {
    operands.outputs.push_back({output.data_ptr(), static_cast<DType>(output.scalar_type())});
  }
  operands.numbers = std::move(numbers);
  const int64_t tiles = (elements + Pointwise::kTile - 1) / Pointwise::kTile;
  at::parallel_for(0, tiles, kTilesPerThread, [&](int64_t begin, int64_t end) {
    pointwise.run(operands, begin * Pointwise::kTile, std::min(end * Pointwise::kTile, elements));
  });
}

}  // namespace

FusedSums::FusedSums(const Op& op, std::span<const at::Tensor> operands, Scalars scalars)
    : inputs(operands.first(op.inputs.size())),
      sums(operands.last(op.arg<int64_t>(op.args.size() - 2))),
      outputs(operands.subspan(inputs.size(), op.outputs.size() - sums.size())),
      numbers(numbers_of(std::span(op.args).first(op.args.size() - 2).subspan(kFusedNumbers), scalars)),
      dims(op.arg<Ints>(op.args.size() - 1)) {}

Ints order_of(const at::Tensor& tensor) {
  Ints order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return tensor.stride(dim); });
  return order;
}

Pointwise::Operands walk_of(std::span<const at::Tensor> tensors, at::IntArrayRef shape, const Ints& order) {
  Pointwise::Operands operands;
  for (const int64_t dim : order) operands.shape.push_back(shape[dim]);
  for (const at::Tensor& input : tensors) {
    Ints strides;
    for (const int64_t dim : order) {
      const int64_t own = dim + input.dim() - std::ssize(shape);
      strides.push_back(own < 0 || input.size(own) == 1 ? 0 : input.stride(own));
    }
    operands.inputs.push_back({input.const_data_ptr(), static_cast<DType>(input.scalar_type()), std::move(strides)});
  }
  operands.simplify();
  return operands;
}

std::vector<double> numbers_of(std::span<const Arg> args, Scalars scalars) {
  std::vector<double> numbers;
  for (const Arg& number : args) numbers.push_back(real_of(scalar_of(number, scalars)));
  return numbers;
}

Kernel fused_kernel(const KernelSpec& spec) {
  return [&op = spec.op, pointwise = Pointwise(formula_of(spec.op))](Tensors& in, Scalars scalars) {
    auto share = [&](auto all, int64_t member) { return share_of_member(op, all, member); };
    const std::span<const at::Tensor> outputs = std::span(in).subspan(op.inputs.size());
    for (int64_t member = 0; member < op.arg<int64_t>(kFusedMembers); ++member) {
      run_member(pointwise, share(std::span(in).first(op.inputs.size()), member), share(outputs, member),
                 numbers_of(share(std::span(op.args).subspan(kFusedNumbers), member), scalars));
    }
    return Tensors(outputs.begin(), outputs.end());
  };
}

// It stores the terms, which a GPU does not, so only plans for GPUs have this op. It lets them be tried without one.
Kernel fused_sums_kernel(const KernelSpec& spec) {
  const Formula formula = formula_of(spec.op);
  return [&op = spec.op, pointwise = Pointwise(formula), real = static_cast<at::ScalarType>(formula.precision)](
             Tensors& in, Scalars scalars) {
    const FusedSums parts(op, in, scalars);
    Shape shape;
    for (const at::Tensor& operand : std::span(in).first(in.size() - parts.sums.size())) {
      shape = at::infer_size(shape, operand.sizes());
    }
    Tensors outputs(parts.outputs.begin(), parts.outputs.end());
    while (outputs.size() < op.outputs.size()) {
      outputs.push_back(outputs.empty() ? at::empty(shape, real) : at::empty_like(outputs[0], real));
    }
    run_member(pointwise, parts.inputs, outputs, parts.numbers);
    auto terms = outputs.end() - std::ssize(parts.sums);
    for (const at::Tensor& sum : parts.sums) sum.copy_(terms++->sum(parts.dims).reshape(sum.sizes()));
    return Tensors();
  };
}

}  // namespace meshwright
