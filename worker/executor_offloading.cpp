// The executor's steps that have offloaded operands.
#include "ir/channels_last.h"
#include "worker/executor.h"
#include "worker/offload/kernels.h"

namespace meshwright {

Offloader& Executor::offloader() const {
  require(offloader_ != nullptr, "a plan offloads, but the job's memory.offload is never");
  return *offloader_;
}

void Executor::prefetch_rows(const Foresight::Inputs& inputs) const {
  if (foresight_) foresight_->prefetch(inputs, offloader());
}

std::function<void(Scalars)> Executor::prepare_offloaded(const Compute& compute, Work& work, const Step& step) {
  std::vector<Slot*> sources;
  std::vector<Slot*> targets;
  for (const BufferId id : compute.op.inputs) sources.push_back(slot(id, step.micro_batch));
  for (const BufferId id : compute.op.outputs) targets.push_back(slot(id, step.micro_batch));
  const bool writes_there = plan_.buffers[compute.op.outputs.at(0)].offloaded;
  return [=, this, &work, dying = step.dying, router = step.router](Scalars scalars) {
    blaming(work.share.op, [&] {
      if (!work.kernel) work.kernel = offloaded_kernel({plan_.buffers, work.share.op, work.seat, target_}, offloader());
      Tensors inputs;
      for (const Slot* source : sources) inputs.push_back(source->tensor);
      for (Slot* gone : dying) gone->tensor.reset();
      const auto kernel = [&](Tensors& operands, Scalars numbers) {
        return router ? router->run(work.kernel, operands, numbers) : work.kernel(operands, numbers);
      };
      if (!writes_there) return compute_into(kernel, inputs, scalars, targets);
      Tensors results = kernel(inputs, scalars);
      for (size_t index = 0; index < targets.size(); ++index) targets[index]->tensor = std::move(results.at(index));
    });
  };
}

std::function<void(Scalars)> Executor::prepare_crossing(const Boxing& boxing, const Step& step) {
  return [this, &boxing, micro_batch = step.micro_batch,
          &crossing = crossing_[key_of(step.position, step.micro_batch)]](Scalars) {
    const bool fetches = boxing.kind == BoxingKind::kFetch;
    for (const auto& [from, to] : boxing.conversions) {
      const at::Tensor& source = slot(from, micro_batch)->tensor;
      Slot& target = *slot(to, micro_batch);
      if (fetches) {
        crossing.copies.emplace_back(source, target.make());
        continue;
      }
      const bool images = moves_channels_last(plan_.buffers[from], plan_.buffers[to]);
      target.tensor = offloader().allocate(source.sizes().vec(), source.scalar_type());
      crossing.copies.emplace_back(
          source.contiguous(images ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous), target.tensor);
    }
    if (observer_ != nullptr) observer_->on_transfer_end();
    crossing.ended = offloader().begin(crossing.copies, fetches);
  };
}

}  // namespace meshwright
