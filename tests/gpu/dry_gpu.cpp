// Runs the GPU kernels of recorded plans as far as that goes without a GPU. dry_run.py loads this, and meanwhile makes
// ATen's CUDA tensors fake ones. Our own kernels are compiled, and their launches checked, but nothing is computed.
#include <set>

#include "ir/graph_text.h"
#include "kernels/cuda/device/compiler.h"
#include "kernels/cuda/launching.h"
#include "kernels/cuda/moves.h"
#include "kernels/cuda/target.h"
#include "tests/gpu/recording.h"
#include "worker/executor.h"

namespace meshwright {
namespace {

class DryGpu final : public Gpu {
 public:
  explicit DryGpu(int capability) : capability_(capability), compiler_(capability, {}) {}

  c10::Device device() const override { return {c10::kCUDA, 0}; }
  int capability() const override { return std::max(capability_, 80); }
  int multiprocessors() const override { return 108; }
  Queue stream() const override { return nullptr; }
  const int64_t* table(const Slice& slice, Queue) override { return slice.table().data(); }
  void seek(int64_t, int64_t offset) override { require(offset % 4 == 0, "ATen's generator cannot seek to ", offset); }
  std::shared_ptr<std::byte> zeros(size_t) override { return nullptr; }

  Function load(const std::string& source) override {
    const std::string macro = "MESHWRIGHT_KERNEL(";
    const auto [entry, added] = words_.emplace(source, std::stoul(source.substr(source.find(macro) + macro.size())));
    if (added && capability_ > 0)
      require(compiler_.compile(source).starts_with("\177ELF"), "NVRTC gave no machine code");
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

// Ops of one kind give a kernel the same work.
std::string kind_of(const Plan& plan, Op op) {
  std::string kind;
  for (std::vector<BufferId>* operands : {&op.inputs, &op.outputs}) {
    for (BufferId& id : *operands) {
      if (id == kNoValue) continue;
      const Buffer& buffer = plan.buffers[std::exchange(id, 0)];
      kind += concat(buffer.type, buffer.layout, buffer.micro_batch.value_or(Sbp()), join(buffer.strides), ' ');
    }
  }
  TextWriter out;
  write_op(out, {op.name, op.args, op.inputs, op.outputs}, [](BufferId) {});
  return kind + std::move(out).finish();
}

}  // namespace
}  // namespace meshwright

// Gives "OPS KERNELS", and then a line for each kind of op that went wrong. Without a capability nothing is compiled.
extern "C" [[gnu::visibility("default")]] const char* run_orders_dry(const char* orders, int capability) {
  using namespace meshwright;
  DryGpu gpu(capability);
  const GpuMoves moves(gpu);
  const CudaTarget target(gpu, true);
  std::set<std::string> seen;
  int64_t count = 0;
  std::set<std::string> failures;
  for_each_plan(orders, [&](const Plan& plan, int rank) {
    for (const Instruction& instruction : plan.stages.at(0).instructions) {
      const auto* compute = std::get_if<Compute>(&instruction.action);
      if (compute == nullptr) continue;
      try {
        if (seen.insert(kind_of(plan, compute->op)).second)
          run_on_blanks(plan, *compute, {rank, 0, plan.micro_batches}, target);
        ++count;
      } catch (const std::exception& error) {
        const std::string text = text_of(error);
        failures.insert(concat(compute->op.name, ": ", text.substr(0, text.find_first_of("\n["))));
      }
    }
  });
  static std::string outcome;
  outcome = concat(count, ' ', gpu.kernels());
  for (const std::string& failure : failures) outcome += '\n' + failure;
  return outcome.c_str();
}
