#include "daemon/worker/gauge.h"

#include <sys/mman.h>

#include <list>

#include "daemon/worker/slot.h"
#include "ir/gauging.h"
#include "ir/ops.h"
#include "ir/strides.h"

namespace meshwright {
namespace {

// On the CPU they take no memory until they are written.
std::shared_ptr<std::byte> zeros_on(Target target, size_t bytes) {
  if (target.gpu != nullptr) return target.gpu->zeros(bytes);
  bytes = std::max<size_t>(bytes, 1);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(start != MAP_FAILED, "the system has no ", bytes >> 20, " MiB for an op's operand");
  return {static_cast<std::byte*>(start), [bytes](std::byte* memory) { munmap(memory, bytes); }};
}

// On a GPU such a kernel does not throw, but ends the process's use of the device.
bool may_fault_on_zeros(const Op& op) {
  constexpr std::array kParts = {"assert",    "multinomial", "repeat_interleave", "segment_reduce", "lu_solve",
                                 "lu_unpack", "ldl_solve",   "ctc_loss",          ops::kProbe};
  const bool known = op.name.starts_with("aten::") || op.name.starts_with("meshwright::");
  return !known ||
         std::ranges::any_of(kParts, [&](const char* part) { return op.name.find(part) != std::string::npos; });
}

// Those that take memory.
int64_t operand_bytes(const Plan& plan, const Op& op, Target target) {
  int64_t bytes = 0;
  for (const auto* operands : {&op.inputs, &op.outputs}) {
    for (const BufferId id : *operands) {
      const bool counts = id != kNoValue && (operands == &op.outputs || target.gpu != nullptr);
      bytes += counts ? plan.buffers[id].largest_bytes(plan.turns) : 0;
    }
  }
  return bytes;
}

void rehearse(const Plan& plan, const Compute& compute, Seat seat, Target target) {
  require(target.gpu == nullptr || !may_fault_on_zeros(compute.op), "it may fault on zeros");
  const Compute::Share share = compute.share(seat);
  Op op = share.op;
  const std::vector<Scalar> ones = with_ones_for_scalars(op);

  std::list<std::shared_ptr<std::byte>> memory;
  std::list<std::byte*> starts;
  auto zeros = [&](int64_t bytes) { return &starts.emplace_back(memory.emplace_back(zeros_on(target, bytes)).get()); };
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
  if (op.name == ops::kLeaveTurn) inputs.emplace_back();
  std::list<Slot> slots;
  std::vector<Slot*> targets;
  for (const BufferId id : op.outputs) {
    targets.emplace_back();
    if (id == kNoValue) continue;
    const Buffer& buffer = plan.buffers[id];
    const auto overwritten = input_blocks.find(buffer.block);
    std::byte* const* base =
        overwritten != input_blocks.end() ? overwritten->second : zeros(buffer.largest_bytes(plan.turns));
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

std::vector<int64_t> gauge_scratch(const Plan& plan, Target target, Pool& pool, int64_t memory_limit) {
  std::vector<int64_t> scratch;
  const Pool::Usage before = pool.usage();
  for (const Instruction& instruction : plan.stages.at(0).instructions) {
    const auto& compute = std::get<Compute>(instruction.action);
    const int64_t room = memory_limit - operand_bytes(plan, compute.op, target);
    if (room <= static_cast<int64_t>(before.live)) {
      scratch.push_back(gauging::kNoRoom);
      continue;
    }
    pool.set_limit(room);
    pool.set_peak(0);
    try {
      rehearse(plan, compute, {plan.stages[0].mesh.first, 0, plan.turns}, target);
      scratch.push_back(static_cast<int64_t>(pool.usage().peak - before.live));
    } catch (const OutOfMemory& lack) {
      scratch.push_back(gauging::at_least(static_cast<int64_t>(lack.wanted - before.live)));
    } catch (const std::exception&) {
      scratch.push_back(gauging::kRefusesZeros);
    }
    pool.trim();
  }
  pool.set_peak(before.peak);
  return scratch;
}

}  // namespace meshwright
