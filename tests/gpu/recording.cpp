#include "tests/gpu/recording.h"

#include <ATen/ops/empty_strided.h>
#include <fcntl.h>

#include <map>
#include "comm/control/worker_link.h"
#include "ir/sizing.h"
#include "ir/strides.h"
#include "worker/scratch_measurement.h"

namespace meshwright {

void for_each_plan(const char* orders, const std::function<void(const Plan&, int rank)>& visit) {
  const WorkerLink recording(Descriptor(open(orders, O_RDONLY | O_CLOEXEC)));
  std::map<int, Message> unsized;
  while (const auto order = recording.receive([](const Message&, size_t size) { return Blob::allocate(size); })) {
    const auto* load = order->as<wire::LoadT>();
    const auto* run = order->as<wire::RunT>();
    if (load != nullptr && load->sizing.empty()) visit(decode_plan(order->payload.bytes), order->rank());
    if (load != nullptr && !load->sizing.empty()) unsized.emplace(load->plan, *order);
    // A plan for a range only ever runs at a run's sizes, and not as it is written.
    if (const auto ranged = unsized.extract(run == nullptr ? -1 : run->plan)) {
      Plan plan = decode_plan(ranged.mapped().payload.bytes);
      Sizing::parse(ranged.mapped().as<wire::LoadT>()->sizing).apply(run->sizes, Numbers(plan));
      visit(plan, ranged.mapped().rank());
    }
  }
}

void run_on_blanks(const Plan& plan, const Compute& compute, Seat seat, const Target& target) {
  Compute::Share share = compute.share(seat);
  if (share.idle) return;
  Op& op = share.op;
  const std::vector<Scalar> ones = with_ones_for_scalars(op);
  auto fake = [&](BufferId id) {
    if (id == kNoValue) return at::Tensor();
    const Buffer& buffer = plan.buffers[id];
    const Shape shape = buffer.local_shape(seat);
    return at::empty_strided(shape, buffer.strides.empty() ? dense_strides(shape) : buffer.strides,
                             target.options(static_cast<at::ScalarType>(buffer.type.dtype)));
  };
  Tensors inputs;
  std::ranges::transform(op.inputs, std::back_inserter(inputs), fake);
  if (fills_results(op)) std::ranges::transform(op.outputs, std::back_inserter(inputs), fake);
  if (has(op, Trait::kAccumulates)) inputs.emplace_back();
  const Tensors results = make_kernel({plan.buffers, op, seat, target})(inputs, ones);
  for (size_t index = 0; index < op.outputs.size() && !fills_results(op); ++index) {
    if (op.outputs[index] == kNoValue) continue;
    const Shape shape = plan.buffers[op.outputs[index]].local_shape(seat);
    require(results.at(index).sizes().equals(shape), "it gives ", results[index].sizes(), ", not [", join(shape), "]");
    require(results[index].device() == target.device(), "it gives a result on ", results[index].device());
  }
}

}  // namespace meshwright
