#pragma once

#include "kernels/common/kernel.h"
#include "kernels/common/walk.h"
#include "ops/formula.h"

// What the CPU's and the GPU's fused kernels share.
namespace meshwright {

// The operands of a fused op that has sums.
struct FusedSums {
  FusedSums(const Op& op, std::span<const at::Tensor> operands, Scalars scalars);
  FusedSums(std::span<const at::Tensor> terms, std::span<const at::Tensor> totals, const Ints& over)
      : inputs(terms), sums(totals), dims(over) {}

  std::span<const at::Tensor> inputs;
  std::span<const at::Tensor> sums;
  std::span<const at::Tensor> outputs;  // The others.
  std::vector<double> numbers;
  const Ints& dims;
};

// Its dimensions as it stores them, from the outermost inwards.
Ints order_of(const at::Tensor& tensor);

// The tensors, broadcast to `shape`, as the inputs of a walk through those dimensions in `order`.
Walk walk_of(std::span<const at::Tensor> tensors, at::IntArrayRef shape, const Ints& order);

// For one of the steps of a log_softmax.
Formula softmax_formula(const Op& op, DType precision);

std::vector<double> numbers_of(std::span<const Arg> args, Scalars scalars);

}  // namespace meshwright
