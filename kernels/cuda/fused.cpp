// The ops that are formulas on a GPU.
#include "kernels/common/fused.h"

#include <ATen/ops/empty.h>

#include "kernels/cuda/formula_kernel.h"
#include "kernels/cuda/target.h"
#include "ops/losses.h"

namespace meshwright {
namespace {

Kernel gpu_fused_kernel(Gpu& gpu, const KernelSpec& spec) {
  return [&op = spec.op, formula = GpuFormula(gpu, formula_of(spec.op))](Tensors& in, Scalars scalars) mutable {
    const ops::Fused view{{op}};
    if (view.has_sums()) {
      const FusedSums parts(op, in, scalars);
      formula.run({parts.inputs, parts.outputs, parts.numbers}, parts.dims, parts.sums);
      return Tensors();
    }
    const std::span<const at::Tensor> inputs = std::span(in).first(op.inputs.size());
    const std::span<const at::Tensor> outputs = std::span(in).subspan(op.inputs.size());
    const std::span<const Arg> numbers = view.numbers();
    std::vector<GpuFormula::Member> members;
    for (int64_t member = 0; member < view.members(); ++member) {
      members.push_back(
          {view.share(inputs, member), view.share(outputs, member), numbers_of(view.share(numbers, member), scalars)});
    }
    formula.run(members);
    return Tensors();
  };
}

Kernel gpu_softmax_kernel(Gpu& gpu, const KernelSpec& spec) {
  return [sums = ops::is<ops::SumExp>(spec.op), shape = spec.output_shape(), dtype = spec.output_dtype(),
          formula = GpuFormula(gpu, softmax_formula(spec.op, spec.output().type.dtype))](Tensors& in, Scalars) mutable {
    Tensors results = {at::empty(shape, in[0].options().dtype(dtype))};
    if (sums) {
      formula.run({in}, {in[0].dim() - 1}, results);
    } else {
      formula.run(std::array{GpuFormula::Member{in, results}});
    }
    return results;
  };
}

}  // namespace

void add_cuda_fused_kernels(KernelTable& table, Gpu& gpu) {
  table[ops::Fused::kPlain] = table[ops::Fused::kWithSums] = std::bind_front(gpu_fused_kernel, std::ref(gpu));
  table[ops::SumExp::kName] = table[ops::LogSoftmax::kName] = table[ops::LogSoftmaxBackward::kName] =
      std::bind_front(gpu_softmax_kernel, std::ref(gpu));
}

}  // namespace meshwright
