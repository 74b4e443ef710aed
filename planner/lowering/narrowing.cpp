#include "planner/lowering/narrowing.h"
#include "ops/attention.h"
#include "ops/fused.h"

namespace meshwright {

void narrow_results(Draft& draft) {
  std::vector<Buffer>& buffers = draft.plan.buffers;
  const std::vector<BufferId> owners = draft.owners();
  std::vector<std::optional<DType>> narrow(buffers.size());  // By owner.
  for (const Draft::Task& task : draft.tasks) {
    const Compute* compute = task.compute();
    const bool takes_any_type = compute != nullptr && (compute->view || ops::is<ops::Fused>(compute->op));
    for (const BufferId id : task.reads()) {
      if (id != kNoValue && !takes_any_type) narrow[owners[id]].reset();
    }
    if (compute == nullptr || compute->flops == 0 || !compute->op.backward) continue;
    const DType own = buffers[task.reads()[0]].type.dtype;
    // Attention's log-sums are wide of themselves, also when it is recomputed.
    const auto attention = ops::as<ops::Attention>(compute->op);
    if (!is_16_bit_real(own) || (attention && !attention->is_backward())) continue;
    for (const BufferId id : task.writes()) {
      if (id != kNoValue) narrow[id] = own;
    }
  }
  for (const Binding& output : draft.plan.outputs) narrow[owners[output.buffer]].reset();
  for (size_t id = 0; id < buffers.size(); ++id)
    buffers[id].type.dtype = narrow[owners[id]].value_or(buffers[id].type.dtype);
}

}  // namespace meshwright
