#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <numeric>

#include "ir/elements.h"
#include "kernels/common/allocator.h"
#include "kernels/common/fused.h"
#include "kernels/cpu/pointwise.h"
#include "kernels/cpu/target.h"
#include "ops/losses.h"

namespace meshwright {
namespace {

// Fewer tiles are not worth another thread.
constexpr int64_t kTilesPerThread = 64;
constexpr int64_t kTermsPerOwnTotal = 32;

std::vector<Walk::Output> outputs_of(std::span<const at::Tensor> tensors) {
  std::vector<Walk::Output> outputs;
  for (const at::Tensor& tensor : tensors)
    outputs.push_back({tensor.data_ptr(), static_cast<DType>(tensor.scalar_type())});
  return outputs;
}

void run_member(const Pointwise& pointwise, std::span<const at::Tensor> inputs, std::span<const at::Tensor> outputs,
                std::vector<double> numbers) {
  const at::Tensor& model = outputs[0];
  const int64_t elements = model.numel();
  if (elements == 0) return;
  Walk operands = walk_of(inputs, model.sizes(), order_of(model));
  operands.outputs = outputs_of(outputs);
  operands.numbers = std::move(numbers);
  const int64_t tiles = (elements + Pointwise::kTile - 1) / Pointwise::kTile;
  at::parallel_for(0, tiles, kTilesPerThread, [&](int64_t begin, int64_t end) {
    pointwise.run(operands, begin * Pointwise::kTile, std::min(end * Pointwise::kTile, elements));
  });
}

Ints order_for_sums(const FusedSums& parts, const Shape& shape) {
  if (!parts.outputs.empty()) return order_of(parts.outputs[0]);
  for (const at::Tensor& input : parts.inputs) {
    if (input.sizes().equals(shape) && std::ranges::count(input.strides(), 0) == 0) return order_of(input);
  }
  Ints order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// Threads share out the outermost dimension. If that is summed, each has totals of its own.
void run_with_sums(const Pointwise& pointwise, const FusedSums& parts, const Shape& shape) {
  const int64_t elements = product(shape);
  if (elements == 0) {
    for (const at::Tensor& sum : parts.sums) sum.zero_();
    return;
  }
  Shape kept = shape;
  for (const int64_t dim : parts.dims) kept.at(dim) = 1;
  const int64_t count = product(kept);
  // The totals take part in the walk as one more input would.
  Tensors walked(parts.inputs.begin(), parts.inputs.end());
  walked.push_back(parts.sums[0].view(kept));
  Walk operands = walk_of(walked, shape, order_for_sums(parts, shape));
  operands.sum_strides = operands.inputs.back().strides;
  operands.inputs.pop_back();
  operands.outputs = outputs_of(parts.outputs);
  operands.numbers = parts.numbers;

  const int64_t outer = operands.shape[0];
  const bool apart = operands.sum_strides[0] == 0;
  const int64_t worthwhile =
      std::min(elements / (kTilesPerThread * Pointwise::kTile), apart ? outer / kTermsPerOwnTotal : outer);
  const int64_t shares = std::clamp<int64_t>(worthwhile, 1, at::get_num_threads());
  const int64_t each = count * std::ssize(parts.sums);
  const at::Tensor memory = at::empty(each * (apart ? shares : 1), at::kDouble);
  auto* totals = memory.mutable_data_ptr<double>();
  std::fill_n(totals, memory.numel(), 0);
  at::parallel_for(0, shares, 1, [&](int64_t begin, int64_t end) {
    Walk own = operands;
    for (int64_t sum = 0; sum < each; sum += count) own.sums.push_back(totals + (apart ? begin * each : 0) + sum);
    pointwise.run(own, outer * begin / shares * (elements / outer), outer * end / shares * (elements / outer));
  });
  for (int64_t at = each; at < memory.numel(); ++at) totals[at % each] += totals[at];
  for (const at::Tensor& sum : parts.sums) {
    with_format(static_cast<DType>(sum.scalar_type()), [&]<class Format>(Format) {
      std::transform(totals, totals + count, static_cast<typename Format::Stored*>(sum.data_ptr()),
                     [](double total) { return Format::store(total); });
    });
    totals += count;
  }
}

Kernel fused_kernel(const KernelSpec& spec) {
  return [&op = spec.op, pointwise = Pointwise(formula_of(spec.op))](Tensors& in, Scalars scalars) {
    const ops::Fused view{{op}};
    const std::span<const at::Tensor> outputs = std::span(in).subspan(op.inputs.size());
    for (int64_t member = 0; member < view.members(); ++member) {
      run_member(pointwise, view.share(std::span(in).first(op.inputs.size()), member), view.share(outputs, member),
                 numbers_of(view.share(view.numbers(), member), scalars));
    }
    return Tensors(outputs.begin(), outputs.end());
  };
}

Kernel fused_sums_kernel(const KernelSpec& spec) {
  return [&op = spec.op, pointwise = Pointwise(formula_of(spec.op))](Tensors& in, Scalars scalars) {
    const FusedSums parts(op, in, scalars);
    Shape shape;
    for (const at::Tensor& operand : std::span(in).first(in.size() - parts.sums.size())) {
      shape = at::infer_size(shape, operand.sizes());
    }
    run_with_sums(pointwise, parts, shape);
    return Tensors();
  };
}

Kernel fused_softmax_kernel(const KernelSpec& spec) {
  return [sums = ops::is<ops::SumExp>(spec.op), shape = spec.output_shape(), dtype = spec.output_dtype(),
          pointwise = Pointwise(softmax_formula(spec.op, spec.output().type.dtype))](Tensors& in, Scalars) {
    Tensors results = {at::empty(shape, dtype)};
    const Steering into_scratch;
    if (sums) {
      run_with_sums(pointwise, {in, results, {in[0].dim() - 1}}, in[0].sizes().vec());
    } else {
      run_member(pointwise, in, results, {});
    }
    return results;
  };
}

}  // namespace

void add_cpu_fused_kernels(KernelTable& table) {
  table[ops::Fused::kPlain] = fused_kernel;
  table[ops::Fused::kWithSums] = fused_sums_kernel;
  table[ops::SumExp::kName] = table[ops::LogSoftmax::kName] = table[ops::LogSoftmaxBackward::kName] =
      fused_softmax_kernel;
}

}  // namespace meshwright
