// Runs the GPU kernels of recorded plans as far as that goes without a GPU. dry_run.py loads this, and meanwhile makes
// ATen's CUDA tensors fake ones. Our own kernels are compiled, and their launches checked, but nothing is computed.
#include <ATen/ops/empty_strided.h>
#include <fcntl.h>

#include "comm/control/worker_link.h"
#include "daemon/worker/executor.h"
#include "daemon/worker/gauge.h"
#include "ir/ops.h"
#include "ir/strides.h"
#include "kernels/cuda/compiler.h"
#include "kernels/gpu/launching.h"
#include "kernels/gpu/moves.h"

namespace meshwright {
namespace {

class DryGpu final : public Gpu {
 public:
  explicit DryGpu(int capability) : capability_(capability), compiler_(capability, {}) {}

  c10::Device device() const override { return {c10::kCUDA, 0}; }
  int capability() const override { return capability_; }
  int multiprocessors() const override { return 108; }
  Queue stream() const override { return nullptr; }
  const int64_t* table(const Slice& slice, Queue) override { return slice.table().data(); }
  void seek(int64_t, int64_t offset) override { require(offset % 4 == 0, "ATen's generator cannot seek to ", offset); }
  std::shared_ptr<std::byte> zeros(size_t) override { return nullptr; }

  Function load(const std::string& source) override {
    const std::string macro = "MESHWRIGHT_KERNEL(";
    const auto [entry, added] = words_.emplace(source, std::stoul(source.substr(source.find(macro) + macro.size())));
    if (added) require(compiler_.compile(source).starts_with("\177ELF"), "NVRTC gave no machine code");
    return &entry->second;
  }

  void launch(Function function, Grid grid, std::span<const int64_t> words, Queue) override {
    require(words.size() == *static_cast<size_t*>(function), "a kernel does not take ", words.size(), " words");
    require(words.size_bytes() <= 4096 && grid.threads_x * grid.threads_y == kBlockThreads && grid.blocks_x > 0 &&
                grid.blocks_x <= INT32_MAX && grid.blocks_y > 0 && grid.blocks_y <= UINT16_MAX,
            "a launch is beyond CUDA's limits");
  }

  int64_t kernels() const { return std::ssize(words_); }

 private:
  int capability_;
  KernelCompiler compiler_;
  std::map<std::string, size_t> words_;  // By source.
};

void run_dry(const Plan& plan, const Compute& compute, Seat seat, Target target) {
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
  if (op.name == ops::kLeaveTurn) inputs.emplace_back();
  const Tensors results = make_kernel({plan.buffers, op, seat, target})(inputs, ones);
  for (size_t index = 0; index < op.outputs.size() && !fills_results(op); ++index) {
    if (op.outputs[index] == kNoValue) continue;
    const Shape shape = plan.buffers[op.outputs[index]].local_shape(seat);
    require(results.at(index).sizes().equals(shape), "it gives ", results[index].sizes(), ", not [", join(shape), "]");
    require(results[index].is_cuda(), "it gives a result on the CPU");
  }
}

int64_t run_plan_dry(const Plan& plan, int rank, Target target) {
  int64_t count = 0;
  for (const Stage& stage : plan.stages) {
    for (const Instruction& instruction : stage.instructions) {
      const auto* compute = std::get_if<Compute>(&instruction.action);
      if (compute == nullptr || !stage.mesh.contains(rank)) continue;
      try {
        run_dry(plan, *compute, {rank, 0, plan.turns}, target);
      } catch (const std::exception& error) {
        fail(compute->op.name, ": ", text_of(error));
      }
      ++count;
    }
  }
  return count;
}

}  // namespace
}  // namespace meshwright

// `orders` is a file of what one worker was sent. Gives "OPS KERNELS", or else what went wrong.
extern "C" [[gnu::visibility("default")]] const char* run_orders_dry(const char* orders, int capability) {
  using namespace meshwright;
  static std::string outcome;
  try {
    DryGpu gpu(capability);
    const GpuMoves moves(gpu);
    const WorkerLink recording(Descriptor(open(orders, O_RDONLY | O_CLOEXEC)));
    int64_t count = 0;
    while (const auto order = recording.receive([](const Message&, size_t size) { return Blob::allocate(size); })) {
      if (order->kind() != wire::Body::Load) continue;
      count += run_plan_dry(decode_plan(order->payload.bytes), order->rank(), {true, &gpu});
    }
    outcome = concat(count, ' ', gpu.kernels());
  } catch (const std::exception& error) {
    outcome = error.what();
  }
  return outcome.c_str();
}
