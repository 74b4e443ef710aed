#include "planner/lowering/accumulating_matmuls.h"

#include "ops/layouts.h"
#include "ops/matrices.h"
#include "ops/micro_batches.h"

namespace meshwright {

void accumulate_in_matmuls(Draft& draft) {
  if (std::ranges::none_of(draft.plan.buffers, [](const Buffer& each) { return each.micro_batch.has_value(); })) return;
  const std::vector<int> makers = draft.makers();
  std::vector<int> readers(makers.size());
  for (const Draft::Task& task : draft.tasks) {
    for (const BufferId id : task.reads()) {
      if (id != kNoValue) ++readers[id];
    }
  }
  for (Draft::Task& task : draft.tasks) {
    Compute* leave = task.compute();
    if (leave == nullptr || !ops::is<ops::LeaveMicroBatch>(leave->op)) continue;
    const Buffer& terms = draft.plan.buffers[leave->op.inputs[0]];
    if (!terms.micro_batch->is_partial() || terms.micro_batch->reduction != Reduction::kSum || terms.type.rank() != 2)
      continue;
    auto sole_maker = [&](BufferId id) -> const Compute* {
      const bool is_sole = readers[id] == 1 && makers[id] >= 0 && draft.tasks[makers[id]].phase == task.phase;
      return is_sole ? draft.tasks[makers[id]].compute() : nullptr;
    };
    bool transposed = false;
    const Compute* maker = sole_maker(leave->op.inputs[0]);
    for (; maker != nullptr && ops::is<ops::Permute>(maker->op); maker = sole_maker(maker->op.inputs[0]))
      transposed = transposed != (dims_of(ops::Permute{{maker->op}}.order(), 2)[0] == 1);
    if (maker == nullptr || !ops::is<ops::PlainMatmul>(maker->op)) continue;
    // Under autocast the sum is wider than the operands.
    if (draft.plan.buffers[maker->op.inputs[0]].type.dtype != terms.type.dtype) continue;

    Compute both = *maker;
    both.op.name = ops::AccumulateMatmul::kName;
    both.op.args.emplace_back(transposed);
    both.op.outputs = leave->op.outputs;
    draft.fused[both.op.outputs[0]] = {*maker, *leave};
    *leave = std::move(both);
  }
  draft.remove_dead_tasks();
}

}  // namespace meshwright
