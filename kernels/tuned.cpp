#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <map>

#include <ATen/Context.h>
#include "ir/ops.h"
#include "ir/ragged_ops.h"
#include "ir/strides.h"
#include "kernels/allocator.h"
#include "kernels/aten_matmul.h"
#include "kernels/cpu/contest.h"
#include "kernels/cpu/contraction.h"
#include "kernels/determinism.h"
#include "kernels/families.h"

namespace meshwright {
namespace {

// By the operands' strides, which are known only when the op runs, and rarely change.
using Primitives = std::map<std::pair<Ints, Ints>, std::shared_ptr<const Primitive>>;

// A smaller matmul is over before its operands have been packed.
constexpr int64_t kLeastMultiplications = 1 << 16;

Array array_of(const at::Tensor& tensor) { return {tensor.sizes().vec(), tensor.strides().vec()}; }

Repeated repetition_of(const KernelSpec& spec) {
  return is_repeated(spec) || at::globalContext().deterministicAlgorithms() ? Repeated::kYes : Repeated::kNo;
}

Tensors run(const Primitive& primitive, const Tensors& inputs, const Array& made) {
  std::vector<const void*> pointers;
  for (const at::Tensor& input : inputs) pointers.push_back(input.const_data_ptr());
  const at::Tensor result = at::empty_strided(made.shape, made.strides, at::kFloat);
  const Steering into_scratch;
  const at::Tensor scratch = at::empty(static_cast<int64_t>(primitive.scratch_bytes()), at::kByte);
  primitive.run(pointers, result.data_ptr(), static_cast<std::byte*>(scratch.data_ptr()));
  return {result};
}

// Row-major or transposed, with any distance between rows.
at::Tensor as_matrix(const at::Tensor& tensor) {
  const bool by_rows = tensor.stride(-1) == 1 && tensor.stride(-2) >= tensor.size(-1);
  const bool by_columns = tensor.stride(-2) == 1 && tensor.stride(-1) >= tensor.size(-2);
  const bool batches_apart = tensor.dim() == 2 || tensor.is_non_overlapping_and_dense();
  return (by_rows || by_columns) && batches_apart ? tensor : row_major(tensor);
}

// A slice of channels-last images stays so.
at::Tensor without_gaps(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return tensor;
  const Steering into_scratch;
  return tensor.contiguous(tensor.suggest_memory_format());
}

bool is_one(const Arg& arg) { return arg == Arg(int64_t{1}) || arg == Arg(1.0); }

bool tunable(const KernelSpec& spec) {
  auto usable = [&](BufferId id) {
    return id == kNoValue ||
           (spec.buffers[id].type.dtype == DType::kFloat32 && product(spec.buffers[id].local_shape(spec.seat)) > 0);
  };
  return spec.target.tuned && std::ranges::all_of(spec.op.inputs, usable);
}

bool is_worth_tuning(const KernelSpec& matmul, int64_t depth) {
  const Shape shape = matmul.output_shape();
  const bool has_vector = depth == 1 || shape.back() == 1 || shape[shape.size() - 2] == 1;
  return tunable(matmul) && !has_vector && product(shape) * depth >= kLeastMultiplications;
}

// PyTorch lets one number stand for all spatial dimensions.
Ints per_dimension(const Ints& list, size_t dims) { return list.size() == 1 ? Ints(dims, list[0]) : list; }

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
  library.def(ops::kGroupedMatmul, grouped_matmul);
  library.def(ops::kMatmulPerGroup, matmul_per_group);
}

Kernel matmul_kernel(const KernelSpec& spec) {
  Kernel plain = aten_kernel(spec.op, spec.target);
  const Shape shape = spec.output_shape();
  const bool bias = spec.op.inputs.size() == 3;
  const size_t first = bias ? 1 : 0;
  if (!is_worth_tuning(spec, spec.input_shape(first).back())) return plain;
  if (bias && !(spec.input_shape(0) == Shape{shape.back()} && is_one(spec.op.args[3]) && is_one(spec.op.args[4]))) {
    return plain;
  }
  return [=, made = Array{shape, dense_strides(shape)}, repeated = repetition_of(spec), primitives = Primitives()](
             Tensors& inputs, Scalars scalars) mutable {
    Tensors operands = {as_matrix(inputs[first]), as_matrix(inputs[first + 1])};
    const Array a = array_of(operands[0]);
    const Array b = array_of(operands[1]);
    const auto [entry, added] = primitives.try_emplace({a.strides, b.strides});
    if (added) entry->second = fastest_matmul(a, b, bias, repeated, aten_matmul);
    if (!entry->second) {
      std::ranges::move(operands, &inputs[first]);
      return plain(inputs, scalars);
    }
    if (bias) operands.push_back(row_major(inputs[0]));
    return run(*entry->second, operands, made);
  };
}

Kernel accumulating_matmul_kernel(const KernelSpec& spec) {
  std::optional<bool> contracts;
  if (spec.target.gpu != nullptr || !is_worth_tuning(spec, spec.input_shape(0).back())) contracts = false;
  return [contracts, repeated = repetition_of(spec), transposed = spec.op.arg<bool>(2)](Tensors& inputs,
                                                                                        Scalars) mutable -> Tensors {
    const at::Tensor a = transposed ? inputs[1].t() : inputs[0];
    const at::Tensor b = transposed ? inputs[0].t() : inputs[1];
    const bool adds = inputs[2].defined();
    if (!contracts.has_value())
      contracts = fastest_matmul(array_of(a), array_of(b), false, repeated, aten_matmul) != nullptr;
    if (!*contracts) return {adds ? inputs[2].addmm_(a, b) : at::mm(a, b)};
    const at::Tensor sum = adds ? inputs[2] : at::empty({a.size(0), b.size(1)}, at::kFloat);
    contract({{a.size(0), a.stride(0), sum.stride(0)},
              {b.size(1), b.stride(1), sum.stride(1)},
              {a.size(1), a.stride(1), b.stride(0)},
              a.const_data_ptr<float>(),
              b.const_data_ptr<float>(),
              sum.mutable_data_ptr<float>(),
              nullptr,
              adds});
    return {sum};
  };
}

// A gradient comes from the op that can compute all three.
Kernel plain_convolution_kernel(const KernelSpec& spec, Operands operands) {
  if (spec.op.name == "aten::convolution") return aten_kernel(spec.op, spec.target, operands);
  const int which = spec.op.name == ops::kConvolutionInputGrad ? 0 : 1;
  const auto whole = std::make_shared<Op>(spec.op);
  whole->name = "aten::convolution_backward";
  whole->args.at(3) = {};
  whole->args.at(10) = which == 0 ? Ints{1, 0, 0} : Ints{0, 1, 0};
  return [whole, which, kernel = aten_kernel(*whole, spec.target, operands)](Tensors& inputs, Scalars scalars) {
    return Tensors{kernel(inputs, scalars).at(which)};
  };
}

Kernel convolution_kernel(const KernelSpec& spec) {
  using Pass = Convolution::Pass;
  const Op& op = spec.op;
  const bool forward = op.name == "aten::convolution";
  const size_t shift = forward ? 0 : 1;  // A gradient's operands and arguments follow that of y.
  Kernel plain =
      spec.target.tuned ? aten_convolution_kernel(spec) : plain_convolution_kernel(spec, Operands::kRowMajor);
  if (!tunable(spec)) return plain;

  const Array made{spec.output_shape(), dense_strides(spec.output_shape(), spec.output().strides)};
  const size_t dims = made.shape.size() - 2;
  // A transposed convolution is the input's gradient of a plain one with the same weight.
  const bool transposed = op.arg<bool>(6 + shift);
  Convolution problem{.pass = forward == transposed ? Pass::kInputGrad : Pass::kForward};
  if (op.name == ops::kConvolutionWeightGrad) problem.pass = Pass::kWeightGrad;
  problem.stride = per_dimension(op.arg<Ints>(3 + shift), dims);
  problem.padding = per_dimension(op.arg<Ints>(4 + shift), dims);
  problem.dilation = per_dimension(op.arg<Ints>(5 + shift), dims);
  problem.groups = op.arg<int64_t>(8 + shift);
  // With so much output padding, the plain one would have more pixels.
  const Ints extra = per_dimension(op.arg<Ints>(7 + shift), dims);
  if (transposed && !std::ranges::equal(extra, problem.stride, std::less())) return plain;
  const bool has_bias = forward && op.inputs[2] != kNoValue;
  problem.bias = has_bias && !transposed;
  return [=, repeated = repetition_of(spec), primitives = Primitives()](Tensors& inputs, Scalars scalars) mutable {
    const bool of_weight = problem.pass == Pass::kWeightGrad;
    Tensors operands = {inputs[0], inputs[forward || of_weight ? 1 : 2]};
    if (transposed && of_weight) std::swap(operands[0], operands[1]);
    for (at::Tensor& operand : operands) operand = without_gaps(operand);
    const auto [entry, added] = primitives.try_emplace({operands[0].strides().vec(), operands[1].strides().vec()});
    if (added) {
      problem.x = problem.pass == Pass::kInputGrad ? made : array_of(operands[of_weight ? 1 : 0]);
      problem.weight = of_weight ? made : array_of(operands[1]);
      problem.y = problem.pass == Pass::kForward ? made : array_of(operands[0]);
      entry->second = fastest_convolution(problem, repeated, aten_matmul);
    }
    if (!entry->second) return plain(inputs, scalars);
    if (problem.bias) operands.push_back(row_major(inputs[2]));
    Tensors results = run(*entry->second, operands, made);
    if (has_bias && transposed) results[0].movedim(1, -1).add_(inputs[2]);
    return results;
  };
}

}  // namespace meshwright
