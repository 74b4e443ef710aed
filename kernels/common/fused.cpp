#include "kernels/common/fused.h"

#include <numeric>

#include "ops/losses.h"

namespace meshwright {
namespace {

// A complex number meets real tensors only in comparisons, where it must equal nothing.
double real_of(const at::Scalar& number) {
  if (!number.isComplex()) return number.toDouble();
  return number.toComplexDouble().imag() == 0 ? number.toComplexDouble().real() : NAN;
}

}  // namespace

FusedSums::FusedSums(const Op& op, std::span<const at::Tensor> operands, Scalars scalars)
    : inputs(operands.first(op.inputs.size())),
      sums(operands.last(ops::Fused{{op}}.sums())),
      outputs(operands.subspan(inputs.size(), op.outputs.size() - sums.size())),
      numbers(numbers_of(ops::Fused{{op}}.numbers(), scalars)),
      dims(ops::Fused{{op}}.summed_dims()) {}

Ints order_of(const at::Tensor& tensor) {
  Ints order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return tensor.stride(dim); });
  return order;
}

Walk walk_of(std::span<const at::Tensor> tensors, at::IntArrayRef shape, const Ints& order) {
  Walk operands;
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

Formula softmax_formula(const Op& op, DType precision) {
  using enum Opcode;
  std::vector<Term> terms = {{kInput, {0}}, {kInput, {1}}};
  if (ops::is<ops::SumExp>(op)) {
    terms.insert(terms.end(), {{kSubtract, {0, 1}}, {kExp, {2}}});
  } else if (ops::is<ops::LogSoftmax>(op)) {
    terms.insert(terms.end(), {{kInput, {2}}, {kSubtract, {0, 1}}, {kSubtract, {3, 2}}});
  } else {
    terms.insert(terms.end(), {{kInput, {2}}, {kExp, {1}}, {kMultiply, {3, 2}}, {kSubtract, {0, 4}}});
  }
  return {precision, terms, {static_cast<int>(terms.size() - 1)}};
}

std::vector<double> numbers_of(std::span<const Arg> args, Scalars scalars) {
  std::vector<double> numbers;
  for (const Arg& number : args) numbers.push_back(real_of(scalar_of(number, scalars)));
  return numbers;
}

}  // namespace meshwright
