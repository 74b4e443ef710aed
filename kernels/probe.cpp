#include "ir/probe.h"

#include <ATen/ops/empty.h>

#include "kernels/allocator.h"
#include "kernels/families.h"

namespace meshwright {

Kernel probe_kernel(const KernelSpec& spec) {
  const auto probed = std::make_shared<Op>(spec.op);
  probed->name = spec.op.arg<std::string>(spec.op.args.size() - 1);
  probed->args.pop_back();
  return [probed, kernel = aten_kernel(*probed, spec.target), device = spec.target.device(),
          shape = spec.output_shape()](Tensors& in, Scalars scalars) {
    std::optional<std::vector<TensorType>> types(std::in_place);
    try {
      const Steering into_scratch;
      for (const at::Tensor& result : kernel(in, scalars)) {
        types->push_back({static_cast<DType>(result.scalar_type()), result.sizes().vec()});
      }
    } catch (const std::exception&) {
      types.reset();  // The script then runs the op itself, and so gets an error that it can catch.
    }
    const at::Tensor answer = at::empty(shape, at::kLong);
    encode_probe(types, std::span(answer.data_ptr<int64_t>(), answer.numel()));
    return Tensors{answer.to(device)};
  };
}

}  // namespace meshwright
