#include "daemon/worker/gauge.h"

#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include <list>

#include "daemon/worker/slot.h"
#include "ir/strides.h"

namespace meshwright {
namespace {

// They take no memory until they are written.
class Zeros {
 public:
  explicit Zeros(size_t bytes) : bytes_(std::max<size_t>(bytes, 1)) {
    start = static_cast<std::byte*>(
        mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    require(start != MAP_FAILED, "the system has no ", bytes >> 20, " MiB for an op's operand");
  }
  Zeros(const Zeros&) = delete;
  Zeros& operator=(const Zeros&) = delete;
  ~Zeros() { munmap(start, bytes_); }

  std::byte* start = nullptr;

 private:
  size_t bytes_;
};

void rehearse(const Plan& plan, const Instruction& instruction, bool tuned_kernels) {
  const Stage& stage = plan.stages.at(0);
  const Seat seat{stage.mesh.first, 0, plan.turns};
  const Compute::Share share = std::get<Compute>(instruction.action).share(seat);
  Op op = share.op;
  // A number that arrives with each run does not change what the kernel needs.
  const std::vector<Scalar> ones = {int64_t{1}};
  for (Arg& arg : op.args) {
    if (auto* scalar = std::get_if<ScalarInput>(&arg)) scalar->slot = 0;
  }
  op.seed_slot = std::min(op.seed_slot, 0);

  std::list<Zeros> memory;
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
    const Zeros& zeros = memory.emplace_back(span * item_size(buffer.type.dtype));
    inputs.back() = at::from_blob(zeros.start, shape, strides, static_cast<at::ScalarType>(buffer.type.dtype));
    input_blocks[buffer.block] = &zeros.start;
  }
  std::list<Slot> slots;
  std::vector<Slot*> targets;
  for (const BufferId id : op.outputs) {
    targets.emplace_back();
    if (id == kNoValue) continue;
    const Buffer& buffer = plan.buffers[id];
    const auto overwritten = input_blocks.find(buffer.block);
    const auto bytes = static_cast<size_t>(buffer.largest_bytes(plan.turns));
    std::byte* const* base =
        overwritten != input_blocks.end() ? overwritten->second : &memory.emplace_back(bytes).start;
    targets.back() = &slots.emplace_back(buffer, seat, nullptr, base);
  }
  // Only the input that is to be overwritten is the kernel's alone.
  Tensors kept = inputs;
  if (!kept.empty() && !targets.empty() && targets[0] != nullptr && kept[0].defined() &&
      targets[0]->overlaps(kept[0])) {
    kept[0].reset();
  }
  if (!share.idle) compute_into(make_kernel({plan.buffers, op, seat, tuned_kernels}), inputs, ones, targets);
}

}  // namespace

std::vector<int64_t> gauge_scratch(const Plan& plan, bool tuned_kernels, Pool& pool) {
  std::vector<int64_t> scratch;
  const Pool::Usage before = pool.usage();
  for (const Instruction& instruction : plan.stages.at(0).instructions) {
    pool.set_peak(0);
    try {
      rehearse(plan, instruction, tuned_kernels);
      scratch.push_back(static_cast<int64_t>(pool.usage().peak - before.live));
    } catch (const OutOfMemory& lack) {
      scratch.push_back(static_cast<int64_t>(lack.wanted - before.live));
    } catch (const std::exception&) {
      scratch.push_back(-1);
    }
  }
  pool.set_peak(before.peak);
  return scratch;
}

}  // namespace meshwright
