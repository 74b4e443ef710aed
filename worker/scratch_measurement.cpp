#include "worker/scratch_measurement.h"

#include <list>

#include "ir/scratch_answers.h"
#include "ir/strides.h"
#include "ops/routing.h"
#include "worker/slot.h"

namespace meshwright {
namespace {

// Those that take memory.
int64_t operand_bytes(const Plan& plan, const Op& op, const Target& target) {
  int64_t bytes = 0;
  for (const auto* operands : {&op.inputs, &op.outputs}) {
    for (const BufferId id : *operands) {
      const bool counts = id != kNoValue && (operands == &op.outputs || target.can.has_own_memory);
      bytes += counts ? plan.buffers[id].largest_bytes(plan.micro_batches) : 0;
    }
  }
  return bytes;
}

void rehearse(const Plan& plan, const Compute& compute, Seat seat, const Target& target) {
  const bool may_fault = !is_built_in(compute.op.name) || has(compute.op, Trait::kFaultsOnZeros);
  require(!target.can.is_asynchronous || !may_fault, "it may fault on zeros");
  const Compute::Share share = compute.share(seat);
  Op op = share.op;
  const std::vector<Scalar> ones = with_ones_for_scalars(op);

  std::list<std::shared_ptr<std::byte>> memory;
  std::list<std::byte*> starts;
  auto zeros = [&](int64_t bytes) { return &starts.emplace_back(memory.emplace_back(target.zeros(bytes)).get()); };
  std::map<int, std::byte* const*> input_blocks;
  Tensors inputs;
  for (const BufferId id : op.inputs) {
    inputs.emplace_back();
    if (id == kNoValue) continue;
    const Buffer& buffer = plan.buffers[id];
    const Shape shape = buffer.local_shape(seat);
    const Ints strides = buffer.strides.empty() ? dense_strides(shape) : buffer.strides;
    int64_t span = 1;
    for (size_t dim = 0; dim < shape.size(); ++dim) span += std::max<int64_t>(shape[dim] - 1, 0) * strides[dim];
    input_blocks[buffer.block] = zeros(span * item_size(buffer.type.dtype));
    inputs.back() =
        tensor_at(starts.back(), shape, strides, target.options(static_cast<at::ScalarType>(buffer.type.dtype)));
  }
  if (has(op, Trait::kAccumulates)) inputs.emplace_back();
  std::list<Slot> slots;
  std::vector<Slot*> targets;
  for (const BufferId id : op.outputs) {
    targets.emplace_back();
    if (id == kNoValue) continue;
    const Buffer& buffer = plan.buffers[id];
    const auto overwritten = input_blocks.find(buffer.block);
    std::byte* const* base =
        overwritten != input_blocks.end() ? overwritten->second : zeros(buffer.largest_bytes(plan.micro_batches));
    targets.back() = &slots.emplace_back(buffer, seat, nullptr, base, target);
  }
  // Only the input that is to be overwritten is the kernel's alone.
  Tensors kept = inputs;
  if (!kept.empty() && !targets.empty() && targets[0] != nullptr && kept[0].defined() &&
      targets[0]->overlaps(kept[0])) {
    kept[0].reset();
  }
  if (share.idle) return;
  const Kernel kernel = make_kernel({plan.buffers, op, seat, target});
  if (!fills_results(op)) return compute_into(kernel, inputs, ones, targets);
  for (Slot* result : targets) inputs.push_back(result->make());
  kernel(inputs, ones);
}

}  // namespace

std::vector<Scalar> with_ones_for_scalars(Op& op) {
  for (Arg& arg : op.args) {
    if (auto* scalar = std::get_if<ScalarInput>(&arg)) scalar->slot = 0;
  }
  op.seed_slot = std::min(op.seed_slot, 0);
  return {int64_t{1}};
}

std::vector<int64_t> measure_scratch(const Plan& plan, const Target& target, Pool& pool, int64_t memory_limit) {
  std::vector<int64_t> scratch;
  const Pool::Usage before = pool.usage();
  for (const Instruction& instruction : plan.stages.at(0).instructions) {
    const auto& compute = std::get<Compute>(instruction.action);
    const int64_t room = memory_limit - operand_bytes(plan, compute.op, target);
    if (room <= static_cast<int64_t>(before.live)) {
      scratch.push_back(scratch_answers::kNoRoom);
      continue;
    }
    pool.set_limit(room);
    pool.set_peak(0);
    try {
      rehearse(plan, compute,
               {std::max(plan.stages[0].mesh.first, ops::sole_rank(plan.buffers, compute.op)), 0, plan.micro_batches},
               target);
      scratch.push_back(static_cast<int64_t>(pool.usage().peak - before.live));
    } catch (const OutOfMemory& lack) {
      scratch.push_back(scratch_answers::at_least(static_cast<int64_t>(lack.wanted - before.live)));
    } catch (const std::exception&) {
      scratch.push_back(scratch_answers::kRefusesZeros);
    }
    pool.trim();
  }
  pool.set_peak(before.peak);
  return scratch;
}

}  // namespace meshwright
