#include "kernels/common/table.h"

#include <ATen/ops/full.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>
#include <algorithm>

namespace meshwright {
namespace {

// An op that makes reals from integers, or from nothing, computes in the default type, which the script may have set.
Kernel with_default_dtype(const KernelSpec& spec, Kernel kernel) {
  auto is_real = [&](BufferId id) { return id != kNoValue && is_floating(spec.buffers[id].type.dtype); };
  if (spec.op.outputs.empty() || !is_real(spec.op.outputs[0]) || std::ranges::any_of(spec.op.inputs, is_real)) {
    return kernel;
  }
  return [kernel = std::move(kernel), dtype = spec.output_dtype()](Tensors& inputs, Scalars scalars) {
    const auto restore = c10::make_scope_exit([usual = c10::get_default_dtype()] { c10::set_default_dtype(usual); });
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(dtype));
    return kernel(inputs, scalars);
  };
}

// Scripts catch such a refusal at the op's line. So a worker gives NaN instead, and the script, which looks for it,
// then runs the op itself for PyTorch's own verdict.
Kernel giving_nan_for_refusal(const KernelSpec& spec, Kernel kernel) {
  return [spec, kernel = std::move(kernel)](Tensors& inputs, Scalars scalars) {
    try {
      return kernel(inputs, scalars);
    } catch (const c10::Error&) {
      Tensors results;
      for (size_t index = 0; index < spec.op.outputs.size(); ++index)
        results.push_back(at::full(spec.output_shape(index), NAN, spec.target.options(spec.output_dtype(index))));
      return results;
    }
  };
}

}  // namespace

KernelTable common_kernels() {
  KernelTable table;
  for (const auto add : {add_attention_kernels, add_convolution_kernels, add_layout_kernels, add_source_kernels,
                         add_micro_batch_kernels, add_table_row_kernels, add_vocabulary_kernels})
    add(table);
  return table;
}

Kernel make_from(const KernelTable& table, const KernelSpec& spec) {
  if (const auto found = table.find(spec.op.name.text()); found != table.end()) return found->second(spec);
  Kernel kernel = aten_kernel(spec.op, spec.target);
  return (has(spec.op, Trait::kRefusesMatrices) ? giving_nan_for_refusal : with_default_dtype)(spec, std::move(kernel));
}

}  // namespace meshwright
