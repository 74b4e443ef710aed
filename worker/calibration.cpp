#include "worker/calibration.h"

#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <chrono>
#include <ctime>

#include "ir/channels_last.h"
#include "ir/strides.h"
#include "ops/attention.h"
#include "ops/convolutions.h"
#include "ops/graph_builder.h"
#include "ops/sources.h"
#include "worker/executor.h"

namespace meshwright {
namespace {

// A rate is the middle one of three stretches, each longer than the time slice of a core that ranks share.
constexpr int kStretches = 3;
constexpr double kStretchSeconds = 0.02;
constexpr int kPings = 16;
// In the probe all ranks begin together. In a step they drift apart, and a transfer moves only once both ends have.
constexpr double kOverlapInSteps = 0.85;
constexpr double kUsableFlops = 3e9;
constexpr double kLongestOverlap = 0.1;

// Each probe is as small as it can be while it still shows the device's speed on large ops.
struct Sizes {
  Shape linear;  // Rows and width.
  Shape half_linear;
  int64_t images;
  Shape heads;
  int64_t cached_elements;
  int64_t elements;
  int64_t transfer_bytes;
};
const Sizes kCoreSizes = {{384, 768}, {192, 512}, 2, {2, 4, 128, 64}, 1 << 16, 1 << 23, 4 << 20};
const Sizes kGpuSizes = {{4096, 3072}, {8192, 4096}, 256, {8, 16, 1024, 64}, 1 << 22, 1 << 25, 64 << 20};

using Clock = std::chrono::steady_clock;
double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

double core_seconds() {
  timespec used{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return static_cast<double>(used.tv_sec) + 1e-9 * static_cast<double>(used.tv_nsec);
}

// A few ops that every rank runs whole, and how much work of some kind they are.
class Probe {
 public:
  Probe() : builder(graph) {}

  ValueId input(Shape shape, DType dtype = DType::kFloat32) {
    return graph.inputs.emplace_back(GraphInput{graph.add_value({dtype, std::move(shape)})}).value;
  }
  ValueId pointwise(const char* name, std::vector<ValueId> inputs) {
    const TensorType type = builder.type(inputs[0]);
    return builder.emit(name, std::vector<Arg>(inputs.size(), TensorArg{}), inputs, type);
  }

  void multiply(int64_t elements, int times) {
    ValueId x = input({elements});
    const ValueId y = input({elements});
    for (int time = 0; time < times; ++time) x = pointwise("aten::mul.Tensor", {x, y});
    work += 3.0 * sizeof(float) * static_cast<double>(elements * times);
  }

  // A linear layer, forward and backward.
  void linear(int64_t rows, int64_t width, DType dtype) {
    const ValueId x = input({rows, width}, dtype);
    const ValueId weight = input({width, width}, dtype);
    for (const auto& [a, b] :
         {std::pair(x, builder.permute(weight, {1, 0})), {x, weight}, {builder.permute(x, {1, 0}), x}}) {
      builder.emit("aten::mm", {TensorArg{}, TensorArg{}}, {a, b}, {dtype, {builder.type(a).shape[0], width}});
      work += static_cast<double>(2 * rows * width * width);
    }
  }

  void convolution(int64_t images, int64_t from, int64_t to, int64_t side, int64_t window, DType dtype) {
    const ValueId x = input({images, from, side, side}, dtype);
    const ValueId y = input({images, to, side, side}, dtype);
    const ValueId weight = input({to, from, window, window}, dtype);
    std::vector<Arg> args = {TensorArg{}, TensorArg{}, TensorArg{}, Ints{1, 1}, Ints(2, window / 2),
                             Ints{1, 1},  false,       Ints{0, 0},  int64_t{1}};
    images_.insert(images_.end(),
                   {x, y, builder.emit("aten::convolution", args, {x, weight, kNoValue}, builder.type(y))});
    args.insert(args.begin() + 3, Arg());
    args.emplace_back(Ints{1, 1, 0});
    images_.push_back(builder.emit(ops::Convolution::kInputGrad, args, {y, x, weight}, builder.type(x)));
    builder.emit(ops::Convolution::kWeightGrad, args, {y, x, weight}, builder.type(weight));
    work += static_cast<double>(3 * 2 * builder.type(y).elements() * from * window * window);
  }

  void attention(const TensorType& type, double dropout) {
    const ValueId q = input(type.shape, type.dtype);
    const ValueId output = graph.add_value(type);
    const ValueId log_sum = graph.add_value({DType::kFloat32, {type.shape.begin(), type.shape.end() - 1}});
    std::vector<Arg> args = {TensorArg{}, TensorArg{}, TensorArg{}, TensorArg{}, true, 0.125, dropout, int64_t{1}};
    builder.append({ops::Attention::kForward, args, {q, q, q, kNoValue}, {output, log_sum}});
    args.insert(args.end(), 3, TensorArg{});
    builder.append({ops::Attention::kBackward,
                    args,
                    {q, q, q, kNoValue, output, log_sum, q},
                    {graph.add_value(type), graph.add_value(type), graph.add_value(type)}});
    work += static_cast<double>(7 * type.elements() * type.shape[2]);  // The mask hides half.
  }

  // Appends the ops to a plan's one stage. Each result dies at its last use. To get the kernels that a step would, its
  // values are terms and not copies.
  void append_to(Plan& plan, bool channels_last = false) const {
    const auto offset = static_cast<BufferId>(plan.buffers.size());
    Stage& stage = plan.stages[0];
    const Buffer whole{{}, Layout(stage.mesh.axes.size()), stage.mesh};
    for (const TensorType& type : graph.values)
      plan.buffers.push_back({type, Layout(stage.mesh.axes.size(), Sbp::partial()), stage.mesh});
    for (const ValueId image : channels_last ? images_ : std::vector<ValueId>())
      plan.buffers[image + offset].strides = dense_strides(graph.values[image].shape, kChannelsLast);
    std::vector<bool> needed_later(graph.values.size());
    for (const GraphInput& each : graph.inputs) {
      plan.inputs.push_back({each.value + offset});
      needed_later[each.value] = true;
    }
    const auto first = std::ssize(stage.instructions);
    for (auto op = graph.ops.rbegin(); op != graph.ops.rend(); ++op) {
      Instruction instruction{Compute{*op, whole}};
      for (auto* values :
           {&std::get<Compute>(instruction.action).op.inputs, &std::get<Compute>(instruction.action).op.outputs}) {
        for (ValueId& value : *values) {
          if (value == kNoValue) continue;
          if (!needed_later[value]) instruction.dying.push_back(value + offset);
          needed_later[value] = true;
          value += offset;
        }
      }
      stage.instructions.insert(stage.instructions.begin() + first, std::move(instruction));
    }
  }

  Graph graph;
  GraphBuilder builder;
  double work = 0;

 private:
  std::vector<ValueId> images_;
};

class Bench {
 public:
  Bench(Mesh cluster, int rank, Backend& backend)
      : sizes(backend.target().can.needs_large_ops ? kGpuSizes : kCoreSizes),
        cluster_(std::move(cluster)),
        rank_(rank),
        backend_(backend) {}

  const Sizes& sizes;

  template <class Build>
  double rate(Build build) {
    Probe probe;
    build(probe);
    Plan plan = empty_plan();
    probe.append_to(plan, backend_.target().can.tuned);
    const auto run = prepare(std::move(plan));
    run();
    slowest(0);
    std::array<double, kStretches> rates{};
    for (double& each : rates) {
      const Clock::time_point start = Clock::now();
      const double core_before = core_seconds();
      for (; seconds_since(start) < kStretchSeconds; each += probe.work) run();
      each /= seconds_since(start);
      core_seconds_ += core_seconds() - core_before;
      timed_seconds_ += seconds_since(start);
    }
    std::ranges::sort(rates);
    return rates[kStretches / 2];
  }

  double core_share() const { return timed_seconds_ > 0 ? core_seconds_ / timed_seconds_ : 1; }

  // Unless `matmul_flops` is 0, also how much of a transfer can pass behind matmuls.
  Link link(int axis, double matmul_flops) {
    const int64_t peers = cluster_.axes[axis] - 1;
    const int64_t piece = sizes.transfer_bytes / peers / static_cast<int64_t>(sizeof(float));
    Link measured{time(gathers(axis, 1, kPings)) / kPings};
    const double once = time(gathers(axis, piece, 1), 1);
    const int count = std::clamp(static_cast<int>(2 * kStretchSeconds / once), 2, 16);
    const double alone = time(gathers(axis, piece, count), matmul_flops > 0 ? kStretches : 1);
    measured.bytes_per_second = static_cast<double>(sizes.transfer_bytes * count) / alone;
    if (matmul_flops == 0) return measured;

    Probe probe;
    while (probe.work < std::min(alone, kLongestOverlap) * matmul_flops)
      probe.linear(sizes.linear[0] * 2 / 3, sizes.linear[1] * 2 / 3, DType::kFloat32);
    Plan computing = empty_plan();
    probe.append_to(computing);
    const double busy = time(std::move(computing));
    const double both = time(gathers(axis, piece, count, &probe));
    measured.overlap = kOverlapInSteps * std::clamp((alone + busy - both) / std::min(alone, busy), 0.0, 1.0);
    return measured;
  }

  // The greatest of all ranks' numbers. None goes on before all have come.
  double slowest(double number) {
    Plan plan = empty_plan();
    Buffer buffer{{DType::kFloat64, {1}}, Layout(2, Sbp::partial(Reduction::kMax)), cluster_};
    plan.buffers = {buffer};
    for (const int axis : {0, 1}) {
      buffer.layout[axis] = Sbp::broadcast();
      plan.buffers.push_back(buffer);
      plan.stages[0].instructions.emplace_back().action = Boxing{BoxingKind::kAllReduce, axis, {{axis, axis + 1}}};
      plan.stages[0].instructions.emplace_back().action = Wait{2 * axis};
    }
    plan.inputs = {{0}};
    plan.outputs = {{2}};
    return prepare(std::move(plan), number)()[0].item<double>();
  }

 private:
  Plan empty_plan() const { return {.stages = {{cluster_}}}; }

  std::function<Tensors()> prepare(Plan plan, double fill = 0.5) {
    Tensors inputs;
    for (const Binding& input : plan.inputs) {
      const Buffer& buffer = plan.buffers[input.buffer];
      const Shape shape = buffer.local_shape({rank_});
      const at::TensorOptions options = backend_.target().options(static_cast<at::ScalarType>(buffer.type.dtype));
      inputs.push_back(at::empty_strided(shape, dense_strides(shape, buffer.strides), options).fill_(fill));
    }
    plan.stages[0].passes = {{0, static_cast<int>(plan.stages[0].instructions.size())}};
    const auto executor = std::make_shared<Executor>(std::move(plan), rank_, backend_.target(), backend_.queues());
    executor->connect();
    return [this, inputs, executor] {
      backend_.note_arena();
      Tensors outputs = executor->run(inputs, {});
      backend_.finish();
      return outputs;
    };
  }

  // The least of some runs after the first, each as long as on the slowest rank.
  double time(Plan plan, int runs = kStretches) {
    const auto run = prepare(std::move(plan));
    run();
    double least = slowest(1e9);
    for (; runs > 0; --runs) {
      const Clock::time_point start = Clock::now();
      run();
      least = std::min(least, slowest(seconds_since(start)));
    }
    return least;
  }

  // All-gathers of `piece` floats from each rank along an axis: one after another, or all behind the probe's ops.
  Plan gathers(int axis, int64_t piece, int count, const Probe* meanwhile = nullptr) const {
    Plan plan = empty_plan();
    const Buffer whole{{DType::kFloat32, {piece * cluster_.axes[axis]}}, Layout(2), cluster_};
    plan.buffers.assign(count + 1, whole);
    plan.buffers[0].layout[axis] = Sbp::split(0, 1, whole.type.shape[0]);
    plan.inputs = {{0}};
    std::vector<Instruction> waits;
    for (BufferId result = 1; result <= count; ++result) {
      std::vector<Instruction>& instructions = plan.stages[0].instructions;
      const Instruction wait{Wait{static_cast<int>(instructions.size())}, {result}};
      instructions.push_back({Boxing{BoxingKind::kAllGather, axis, {{0, result}}}});
      (meanwhile == nullptr ? instructions : waits).push_back(wait);
    }
    if (meanwhile != nullptr) meanwhile->append_to(plan);
    std::ranges::move(waits, std::back_inserter(plan.stages[0].instructions));
    return plan;
  }

  Mesh cluster_;
  int rank_;
  Backend& backend_;
  double core_seconds_ = 0;
  double timed_seconds_ = 0;
};

Rates measure_rates(Bench& bench, std::optional<DType> half) {
  const Sizes& sizes = bench.sizes;
  Rates rates;
  // Most of a forecast rests on this one rate, and a shared core's speed drifts, so it is taken at three times.
  auto matmul = [&] {
    return bench.rate([&](Probe& probe) { probe.linear(sizes.linear[0], sizes.linear[1], DType::kFloat32); });
  };
  std::array<double, 3> matmuls = {matmul()};
  rates.ops = bench.rate([](Probe& probe) {
    probe.multiply(4, 100);
    probe.work = 100;
  });
  // Without instructions for them, 16-bit matmuls can be hundreds of times slower, and a large one would take too long.
  rates.half_matmul_flops = bench.rate([&](Probe& probe) { probe.linear(48, 64, half.value_or(DType::kBFloat16)); });
  if (bench.slowest(1 / rates.half_matmul_flops) < 1 / kUsableFlops) {
    rates.half_matmul_flops = bench.rate([&](Probe& probe) {
      probe.linear(sizes.half_linear[0], sizes.half_linear[1], half.value_or(DType::kBFloat16));
    });
  }
  auto convolution = [&](DType dtype) {
    return bench.rate([&](Probe& probe) {
      probe.convolution(sizes.images, 128, 128, 14, 3, dtype);
      probe.convolution(sizes.images, 128, 512, 20, 1, dtype);
      probe.convolution(sizes.images, 512, 128, 20, 1, dtype);
    });
  };
  auto attention = [&](DType dtype, double dropout) {
    return bench.rate([&](Probe& probe) { probe.attention({dtype, sizes.heads}, dropout); });
  };
  rates.convolution_flops = convolution(DType::kFloat32);
  matmuls[1] = matmul();
  rates.attention_flops = attention(DType::kFloat32, 0);
  rates.dropout_attention_flops = attention(DType::kFloat32, 0.1);
  // A GPU has other kernels for 16 bits, which gain more or less than its matmuls do.
  if (half) {
    rates.half_convolution_flops = convolution(*half);
    rates.half_attention_flops = attention(*half, 0);
    rates.half_dropout_attention_flops = attention(*half, 0.1);
  }
  const int64_t cached = sizes.cached_elements;
  rates.random_numbers = bench.rate([&](Probe& probe) {
    probe.builder.emit(ops::Draw::kUniform, {int64_t{1}}, {}, {DType::kFloat32, {cached}});
    probe.work = static_cast<double>(cached);
  });
  rates.function_values = bench.rate([&](Probe& probe) {
    probe.pointwise("aten::tanh", {probe.input({cached})});
    probe.work = static_cast<double>(cached);
  });
  rates.cache_bytes = bench.rate([&](Probe& probe) { probe.multiply(cached, 8); });
  rates.memory_bytes = bench.rate([&](Probe& probe) { probe.multiply(sizes.elements, 1); });
  matmuls[2] = matmul();
  std::ranges::sort(matmuls);
  rates.matmul_flops = matmuls[1];
  return rates;
}

}  // namespace

Measurement calibrate(const Mesh& cluster, int rank, bool links_only, Backend& backend) {
  Bench bench(cluster, rank, backend);
  Hardware hardware{cluster.axes[0], cluster.axes[1]};
  if (!links_only) hardware.per_second = measure_rates(bench, backend.target().can.fast_16_bits);
  const double flops = links_only ? 0 : hardware.per_second.matmul_flops;
  if (hardware.nodes > 1) hardware.between_nodes = bench.link(0, flops);
  if (hardware.devices_per_node > 1 && !links_only) hardware.within_node = bench.link(1, flops);
  return {hardware, bench.core_share()};
}

}  // namespace meshwright
