// Convolutions on ATen, in the layout that the plan has for them. For cuDNN, it chooses an algorithm the first time
// that it sees a problem, and keeps it.
#include "ir/ops.h"
#include "ir/strides.h"
#include "kernels/allocator.h"
#include "kernels/determinism.h"
#include "kernels/families.h"

namespace meshwright {

Kernel aten_convolution_kernel(const KernelSpec& spec) {
  const bool forward = spec.op.name == "aten::convolution";
  const size_t images = forward ? 2 : 3;  // The inputs but for a bias.
  bool channels_last = !spec.output().strides.empty();
  // ATen's copies of the operands must pass too.
  int64_t bound = std::max(kLargestWorkspace, spec.output().largest_bytes(spec.seat.turns));
  for (size_t index = 0; index < images; ++index) {
    channels_last = channels_last || (!spec.input(index).strides.empty() && spec.input(index).strides[1] == 1);
    bound = std::max(bound, spec.input(index).largest_bytes(spec.seat.turns));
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

}  // namespace meshwright
