// The ops that are formulas on a GPU.
#include "kernels/fused.h"

#include <ATen/ops/empty.h>

#include "ir/ops.h"
#include "kernels/families.h"
#include "kernels/gpu/formula_kernel.h"

namespace meshwright {

Kernel gpu_fused_kernel(const KernelSpec& spec) {
  return [&op = spec.op, formula = GpuFormula(*spec.target.gpu, formula_of(spec.op))](Tensors& in,
                                                                                      Scalars scalars) mutable {
    if (op.name == ops::kFusedSums) {
      const FusedSums parts(op, in, scalars);
      formula.run({parts.inputs, parts.outputs, parts.numbers}, parts.dims, parts.sums);
      return Tensors();
    }
    const std::span<const at::Tensor> inputs = std::span(in).first(op.inputs.size());
    const std::span<const at::Tensor> outputs = std::span(in).subspan(op.inputs.size());
    const std::span<const Arg> numbers = std::span(op.args).subspan(kFusedNumbers);
    std::vector<GpuFormula::Member> members;
    for (int64_t member = 0; member < op.arg<int64_t>(kFusedMembers); ++member) {
      members.push_back({share_of_member(op, inputs, member), share_of_member(op, outputs, member),
                         numbers_of(share_of_member(op, numbers, member), scalars)});
    }
    formula.run(members);
    return Tensors();
  };
}

Kernel gpu_softmax_kernel(const KernelSpec& spec) {
  return [sums = spec.op.name == ops::kSumExp, shape = spec.output_shape(), dtype = spec.output_dtype(),
          formula = GpuFormula(*spec.target.gpu, softmax_formula(spec.op.name, spec.output().type.dtype))](
             Tensors& in, Scalars) mutable {
    Tensors results = {at::empty(shape, in[0].options().dtype(dtype))};
    if (sums) {
      formula.run({in}, {in[0].dim() - 1}, results);
    } else {
      formula.run(std::array{GpuFormula::Member{in, results}});
    }
    return results;
  };
}

}  // namespace meshwright
