#include "kernels/common/aten_convolution.h"

#include "ir/strides.h"
#include "kernels/common/allocator.h"
#include "kernels/common/determinism.h"
#include "ops/convolutions.h"

namespace meshwright {

Kernel plain_convolution_kernel(const KernelSpec& spec, Operands operands) {
  const ops::Convolution view{{spec.op}};
  if (view.is_forward()) return aten_kernel(spec.op, spec.target, operands);
  const auto whole = std::make_shared<Op>(view.in_aten());
  return [whole, which = view.is_weight_grad() ? 1 : 0, kernel = aten_kernel(*whole, spec.target, operands)](
             Tensors& inputs, Scalars scalars) { return Tensors{kernel(inputs, scalars).at(which)}; };
}

Kernel aten_convolution_kernel(const KernelSpec& spec) {
  const bool forward = ops::Convolution{{spec.op}}.is_forward();
  const size_t images = forward ? 2 : 3;  // The inputs but for a bias.
  bool channels_last = !spec.output().strides.empty();
  // ATen's copies of the operands must pass too.
  int64_t bound = std::max(kLargestWorkspace, spec.output().largest_bytes(spec.seat.micro_batches));
  for (size_t index = 0; index < images; ++index) {
    channels_last = channels_last || (!spec.input(index).strides.empty() && spec.input(index).strides[1] == 1);
    bound = std::max(bound, spec.input(index).largest_bytes(spec.seat.micro_batches));
  }
  channels_last = channels_last && spec.output().type.rank() == 4;
  const auto format = channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  const bool yields = !is_repeated(spec);
  return [=, kernel = plain_convolution_kernel(spec, Operands::kAsTheyLie)](Tensors& in, Scalars scalars) {
    for (size_t index = 0; index < images; ++index) {
      const Steering into_scratch;
      in[index] = in[index].contiguous(format);
    }
    if (forward && in[2].defined()) in[2] = row_major(in[2]);
    WorkspaceBound within(bound, yields);
    try {
      return kernel(in, scalars);
    } catch (const c10::Error&) {
      if (within.shortage) throw OutOfMemory(*within.shortage);
      throw;
    }
  };
}

void add_convolution_kernels(KernelTable& table) {
  using ops::Convolution;
  table[Convolution::kForward] = table[Convolution::kInputGrad] = table[Convolution::kWeightGrad] =
      aten_convolution_kernel;
}

}  // namespace meshwright
