// sanitized_kernels ORDERS...
//
// Runs the generated kernels of recorded plans with each operand in a heap block of its own, where AddressSanitizer
// sees any access past its end. HOST_GPU_FLAGS must ask for the sanitizers. Prints the numbers of kernels and of
// launches.
#include <iostream>
#include <list>

#include "base/user_folders.h"
#include "comm/collectives/route.h"
#include "kernels/cuda/device/compiler.h"
#include "kernels/cuda/moves.h"
#include "kernels/cuda/target.h"
#include "ops/losses.h"
#include "ops/sources.h"
#include "tests/gpu/host/kernel.h"
#include "tests/gpu/recording.h"

namespace meshwright {
namespace {

class HeapGpu final : public Gpu {
 public:
  c10::Device device() const override { return c10::kCPU; }
  int capability() const override { return 90; }
  int multiprocessors() const override { return 132; }
  Queue stream() const override { return nullptr; }
  const int64_t* table(const Slice& slice, Queue) override { return slice.table().data(); }
  void seek(int64_t, int64_t) override {}
  std::shared_ptr<std::byte> zeros(size_t) override { return nullptr; }

  Function load(const std::string& source) override {
    if (!kernels.contains(source)) kernels.emplace(source, compiler_.compile(source).substr(sizeof(size_t)));
    return &kernels.at(source);
  }

  void launch(Function function, Grid grid, std::span<const int64_t> words, Queue) override {
    auto extent = [](int64_t x, int64_t y) {
      return host_gpu::Extent{static_cast<unsigned>(x), static_cast<unsigned>(y)};
    };
    static_cast<host_gpu::HostKernel*>(function)->run(extent(grid.blocks_x, grid.blocks_y),
                                                      extent(grid.threads_x, grid.threads_y), words);
    ++launches;
  }

  std::map<std::string, host_gpu::HostKernel> kernels;
  int64_t launches = 0;

 private:
  KernelCompiler compiler_{90, cache_folder() / "kernels"};
};

class KernelMover final : public Mover {
 public:
  explicit KernelMover(Gpu& gpu) : moves_(gpu) {}

  void pack(const Slice& slice, const std::byte* piece, std::byte* packed) override {
    moves_.pack(slice, piece, packed, {});
  }
  void unpack(const Slice& slice, const std::byte* packed, std::byte* piece) override {
    moves_.unpack(slice, packed, piece, {});
  }
  void reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype,
              Reduction reduction) override {
    moves_.reduce(terms, result, dtype, reduction, {});
  }
  void fill_neutral(std::span<std::byte> result, DType dtype, Reduction) override { moves_.fill(result, dtype, 0, {}); }

 private:
  GpuMoves moves_;
};

void run_boxing(const Plan& plan, const Boxing& boxing, Seat seat, Mover& mover) {
  const Route route(plan.buffers, boxing, seat, Route::Style::kCollectives);
  std::list<std::vector<std::byte>> blocks;
  auto piece = [&](BufferId id) {
    const Buffer& buffer = plan.buffers[id];
    return blocks
        .emplace_back(buffer.mesh.contains(seat.rank) ? TensorType{buffer.type.dtype, buffer.local_shape(seat)}.bytes()
                                                      : 0)
        .data();
  };
  Route::Memory memory{.scratch = blocks.emplace_back(route.scratch_bytes()).data()};
  for (const auto& [from, to] : boxing.conversions) {
    memory.sources.push_back(piece(from));
    memory.results.push_back(piece(to));
  }
  if (!communicates(boxing.kind)) return route.run_locally(memory, mover);
  for (int phase = 0; phase < Route::kPhases; ++phase) {
    route.begin(phase, memory, mover);
    route.end(phase, memory, mover);
  }
}

bool is_generated(const Op& op) {
  return fills_results(op) || ops::is<ops::Draw>(op) || ops::is<ops::SumExp>(op) || ops::is<ops::LogSoftmax>(op) ||
         ops::is<ops::LogSoftmaxBackward>(op);
}

}  // namespace
}  // namespace meshwright

int main(int count, char** words) try {
  using namespace meshwright;
  HeapGpu gpu;
  KernelMover mover(gpu);
  for (const char* orders : std::span(words + 1, count - 1)) {
    for_each_plan(orders, [&](const Plan& plan, int rank) {
      const Seat seat{rank, plan.micro_batches - 1, plan.micro_batches};
      for (const Instruction& instruction : plan.stages.at(0).instructions) {
        const auto* compute = std::get_if<Compute>(&instruction.action);
        if (compute != nullptr && is_generated(compute->op)) run_on_blanks(plan, *compute, seat, CudaTarget(gpu, true));
        if (const auto* boxing = std::get_if<Boxing>(&instruction.action)) run_boxing(plan, *boxing, seat, mover);
      }
    });
  }
  std::cout << gpu.kernels.size() << ' ' << gpu.launches << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
