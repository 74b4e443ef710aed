// Matmuls and convolutions, on the fastest of the kernels that can run each.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/mm.h>

#include <map>

#include <ATen/Context.h>
#include "ir/strides.h"
#include "kernels/common/allocator.h"
#include "kernels/common/aten_convolution.h"
#include "kernels/common/determinism.h"
#include "kernels/cpu/aten_matmul.h"
#include "kernels/cpu/contest.h"
#include "kernels/cpu/contraction.h"
#include "kernels/cpu/few_rows.h"
#include "kernels/cpu/target.h"
#include "ops/convolutions.h"
#include "ops/matrices.h"
#include "ops/micro_batches.h"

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

bool tunable(const KernelSpec& spec) {
  auto usable = [&](BufferId id) {
    return id == kNoValue ||
           (spec.buffers[id].type.dtype == DType::kFloat32 && product(spec.buffers[id].local_shape(spec.seat)) > 0);
  };
  return std::ranges::all_of(spec.op.inputs, usable);
}

bool is_worth_tuning(const KernelSpec& matmul, int64_t depth) {
  const Shape shape = matmul.output_shape();
  const bool has_vector = depth == 1 || shape.back() == 1 || shape[shape.size() - 2] == 1;
  return tunable(matmul) && !has_vector && product(shape) * depth >= kLeastMultiplications;
}

// PyTorch lets one number stand for all spatial dimensions.
Ints per_dimension(const Ints& list, size_t dims) { return list.size() == 1 ? Ints(dims, list[0]) : list; }

// `other` serves for operands that lie otherwise than a linear layer's.
Kernel with_few_rows(const Shape& shape, bool bias, Kernel other) {
  return [=, other = std::move(other)](Tensors& inputs, Scalars scalars) {
    const at::Tensor& x = inputs[bias ? 1 : 0];
    const at::Tensor& weight = inputs.back();
    if (x.stride(1) != 1 || weight.stride(0) != 1 || (bias && inputs[0].stride(0) != 1)) return other(inputs, scalars);
    const at::Tensor result = at::empty(shape, at::kFloat);
    multiply({shape[0], shape[1], x.size(1), x.const_data_ptr<float>(), x.stride(0), weight.const_data_ptr<float>(),
              weight.stride(1), bias ? inputs[0].const_data_ptr<float>() : nullptr, result.mutable_data_ptr<float>()});
    return Tensors{result};
  };
}

Kernel timed_matmul_kernel(const KernelSpec& spec, int64_t depth, bool bias, Kernel plain) {
  const Shape shape = spec.output_shape();
  const size_t first = bias ? 1 : 0;
  if (!is_worth_tuning(spec, depth)) return plain;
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

Kernel matmul_kernel(const KernelSpec& spec) {
  Kernel plain = aten_kernel(spec.op, spec.target);
  const Shape shape = spec.output_shape();
  const bool bias = spec.op.inputs.size() == 3;
  if (bias && (spec.input_shape(0) != Shape{shape.back()} || ops::MatmulWithBias{{spec.op}}.is_scaled())) return plain;
  const int64_t depth = spec.input_shape(bias ? 1 : 0).back();
  Kernel timed = timed_matmul_kernel(spec, depth, bias, std::move(plain));
  const bool has_few_rows = shape.size() == 2 && shape[0] <= FewRows::kMostRows && depth >= FewRows::kLeastDepth;
  return has_few_rows && tunable(spec) ? with_few_rows(shape, bias, std::move(timed)) : timed;
}

// The product goes into scratch memory, so that any kernel can make it.
Kernel in_place_matmul_kernel(const KernelSpec& spec) {
  const int64_t depth = spec.input_shape(1).back();
  Kernel plain = aten_kernel(spec.op, spec.target);
  if (!is_worth_tuning(spec, depth)) return plain;
  const Kernel on_blas = [](Tensors& inputs, Scalars) { return Tensors{at::mm(inputs[0], inputs[1])}; };
  return [view = ops::MatmulWithBias{{spec.op}}, plain = std::move(plain),
          multiply = timed_matmul_kernel(spec, depth, false, on_blas)](Tensors& inputs, Scalars scalars) {
    const at::Scalar alpha = scalar_of(view.alpha(), scalars);
    if (!scalar_of(view.beta(), scalars).equal(1) || alpha.equal(0)) return plain(inputs, scalars);
    const at::Tensor sum = writable(std::move(inputs[0]));
    const Steering into_scratch;
    Tensors factors = {inputs[1], inputs[2]};
    return Tensors{sum.add_(multiply(factors, scalars)[0], alpha)};
  };
}

Kernel contracting_accumulation_kernel(const KernelSpec& spec) {
  std::optional<bool> contracts;
  if (!is_worth_tuning(spec, spec.input_shape(0).back())) contracts = false;
  return [contracts, repeated = repetition_of(spec), transposed = ops::AccumulateMatmul{{spec.op}}.transposed()](
             Tensors& inputs, Scalars) mutable -> Tensors {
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

// oneDNN takes a quarter longer for the weight's gradient of a 1×1 convolution in bf16 than for the same matmul.
Kernel with_matmul_for_weight_grad(const KernelSpec& spec, Kernel other) {
  const ops::Convolution view{{spec.op}};
  const Shape shape = spec.output_shape();
  auto all_are = [](const Ints& list, int64_t wanted) { return std::ranges::count(list, wanted) == std::ssize(list); };
  if (!view.is_weight_grad() || view.transposed() || view.groups() != 1 ||
      spec.input(0).type.dtype != DType::kBFloat16 || shape.size() != 4 || shape[2] * shape[3] != 1 ||
      !all_are(view.stride(), 1) || !all_are(view.padding(), 0))
    return other;
  return [shape, other = std::move(other)](Tensors& inputs, Scalars scalars) {
    auto lies_right = [](const at::Tensor& images) { return images.is_contiguous(at::MemoryFormat::ChannelsLast); };
    if (!lies_right(inputs[0]) || !lies_right(inputs[1])) return other(inputs, scalars);
    auto pixels = [](const at::Tensor& images) { return images.permute({0, 2, 3, 1}).flatten(0, 2); };
    return Tensors{at::mm(pixels(inputs[0]).t(), pixels(inputs[1])).view(shape)};
  };
}

Kernel convolution_kernel(const KernelSpec& spec) {
  using Pass = Convolution::Pass;
  const Op& op = spec.op;
  const ops::Convolution view{{op}};
  const bool forward = view.is_forward();
  Kernel plain = aten_convolution_kernel(spec);
  if (!tunable(spec)) return with_matmul_for_weight_grad(spec, std::move(plain));

  const Array made{spec.output_shape(), dense_strides(spec.output_shape(), spec.output().strides)};
  const size_t dims = made.shape.size() - 2;
  // A transposed convolution is the input's gradient of a plain one with the same weight.
  const bool transposed = view.transposed();
  Convolution problem{.pass = forward == transposed ? Pass::kInputGrad : Pass::kForward};
  if (view.is_weight_grad()) problem.pass = Pass::kWeightGrad;
  problem.stride = per_dimension(view.stride(), dims);
  problem.padding = per_dimension(view.padding(), dims);
  problem.dilation = per_dimension(view.dilation(), dims);
  problem.groups = view.groups();
  // With so much output padding, the plain one would have more pixels.
  const Ints extra = per_dimension(view.output_padding(), dims);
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

}  // namespace

void add_cpu_product_kernels(KernelTable& table) {
  using ops::Convolution;
  table[ops::PlainMatmul::kName] = table[ops::MatmulWithBias::kName] = table["aten::bmm"] = matmul_kernel;
  table[ops::MatmulWithBias::kInPlace] = in_place_matmul_kernel;
  table[ops::AccumulateMatmul::kName] = contracting_accumulation_kernel;
  table[Convolution::kForward] = table[Convolution::kInputGrad] = table[Convolution::kWeightGrad] = convolution_kernel;
}

}  // namespace meshwright
