#include "comm/collectives/route.h"
#include "ops/formula.h"
#include "ops/fused.h"
#include "ops/sources.h"
#include "planner/verify/verify.h"
#include "tests/planning.h"

namespace meshwright {
namespace {

constexpr int64_t kMebibyte = 1 << 20;

std::vector<Op> fused_ops(const Plan& plan) {
  std::vector<Op> found;
  for_each_run<Compute>(plan, [&](const Compute& compute, const Stage&, int) {
    if (ops::is<ops::Fused>(compute.op)) found.push_back(compute.op);
  });
  return found;
}

TEST(Fusion, AnUpdateOfSeveralOpsNeedsNoArena) {
  Sketch sketch;
  const ValueId weight = sketch.weight({512, 512});
  const ValueId gradient = sketch.input({512, 512});
  const TensorType type = sketch.builder.type(weight);
  const ValueId root = sketch.builder.emit("aten::sqrt", {TensorArg{}}, {sketch.relu(gradient)}, type);
  sketch.update(weight, sketch.builder.emit("aten::div.Tensor", {TensorArg{}, TensorArg{}}, {gradient, root}, type));
  const Plan plan = plan_of(sketch.graph, {}).segment.plan;
  EXPECT_EQ(plan.stages[0].instructions.size(), 1);
  EXPECT_EQ(plan.stages[0].arena_bytes, 0);
  EXPECT_GT(plan_of(sketch.graph, unfused()).segment.plan.stages[0].arena_bytes, 0);
}

TEST(Fusion, SmallWeightsAreUpdatedByOneOp) {
  const std::vector<Op> ops = fused_ops(plan_of(training_step(64, 16, 30), {}).segment.plan);
  EXPECT_EQ(ops::Fused{{ops.back()}}.members(), 30);
}

TEST(Ordering, AGradientThatNothingHoldsIsUsedUpAtOnce) {
  const Plan plan = plan_of(training_step(8, 512, 32), {}).segment.plan;
  EXPECT_LT(plan.stages[0].arena_bytes, 3 * kMebibyte) << "of 32 gradients, each of 1 MiB";
}

TEST(Arena, AGatheredWeightTakesTheMemoryOfTheOldOne) {
  const Plan plan = plan_of(training_step(64, 512, 8), {1, 4}, {.data = 4, .zero = 1}).segment.plan;
  for (const Binding& output : plan.outputs)
    EXPECT_GE(plan.stages[0].blocks[plan.buffers[output.buffer].block].input, 0);
}

TEST(Arena, ItDoesNotGrowWithTheMicroBatches) {
  auto arena = [](int micro_batches) {
    const Pins pins{.pipeline = 4, .micro_batches = micro_batches, .schedule = Schedule::kOneForwardOneBackward};
    return plan_of(training_step(64 * micro_batches, 128, 16), {4, 1}, pins).segment.plan.stages[1].arena_bytes;
  };
  EXPECT_EQ(arena(8), arena(64));
}

TEST(Arena, ItsScratchServesEveryRanksRoutes) {
  for (int64_t seed = 0; seed < 120; ++seed) {
    const Graph graph = training_step(seed % 2 == 0 ? 768 : 301, seed % 3 == 0 ? 384 : 250, 3);
    const Plan plan = plan_of(graph, {seed % 4 == 0 ? 3 : 2, 4}, {.random_plan = seed}).segment.plan;
    for_each_run<Boxing>(plan, [&](const Boxing& boxing, const Stage& stage, int micro_batch) {
      const int64_t planned = boxing.scratch_block < 0 ? 0 : stage.blocks[boxing.scratch_block].bytes;
      for (int rank = stage.mesh.first; stage.mesh.contains(rank); ++rank) {
        const Route route(plan.buffers, boxing, {rank, micro_batch, plan.micro_batches});
        ASSERT_LE(route.scratch_bytes(), planned) << name_of(boxing.kind) << " under seed " << seed;
      }
    });
  }
}

TEST(Arena, TheVerifierRefusesBlocksThatMeet) {
  const Pins pins{.pipeline = 2, .micro_batches = 4, .schedule = Schedule::kOneForwardOneBackward};
  const Plan sound = plan_of(training_step(64, 64, 4), {2, 1}, pins).segment.plan;
  auto expect_refusal = [&](auto damage, const char* why) {
    Plan plan = sound;
    std::ranges::for_each(plan.stages[0].blocks, damage);
    EXPECT_THAT([&] { verify(plan); }, fails_with(why));
  };
  expect_refusal([](Block& block) { block.offset = 0; }, "still in use");
  expect_refusal([](Block& block) { block.copies = 1; }, "still in use");
  expect_refusal([](Block& block) { block.offset += Block::kAlignment; }, "does not hold");
}

// One micro-batch, so that only recomputation can save memory.
Planned plan_deep(std::optional<int64_t> limit, Recompute recompute = Recompute::kAuto) {
  return plan_of(training_step(4096, 64, 64), {}, {.micro_batches = 1, .memory_limit = limit, .recompute = recompute});
}

// The link is just fast enough for a layer's transfers to pass behind its matmuls.
TEST(Overlap, ShardedWeightsAndTheirGradientsTravelBehindOtherLayers) {
  Hardware hardware{1, 4};
  hardware.within_node = {
      .latency_seconds = 1e-6, .bytes_per_second = hardware.per_second.matmul_flops / 200, .overlap = 1};
  for (const int micro_batches : {1, 2}) {
    const Pins pins{.data = 4, .micro_batches = micro_batches, .zero = 3};
    const Planned planned = plan_of(training_step(4096 * micro_batches, 2048, 64), hardware, pins);
    const TimeSpent& time = planned.segment.forecast.time;
    const double travelling =
        static_cast<double>(planned.segment.forecast.stages[0].sent_bytes) / hardware.within_node.bytes_per_second;
    EXPECT_GT(travelling, time.computing / 4);
    EXPECT_LT(time.communicating, travelling / 4) << micro_batches;
  }
}

TEST(Recomputation, ItGrowsAsTheLimitFalls) {
  const SegmentPlan free = plan_deep({}).segment;
  EXPECT_EQ(free.recomputed_ops, 0);
  int before = 0;
  for (const int percent : {85, 60, 35}) {
    const SegmentPlan limited = plan_deep(free.peak_bytes() * percent / 100).segment;
    EXPECT_LE(limited.peak_bytes(), free.peak_bytes() * percent / 100);
    EXPECT_GT(limited.recomputed_ops, std::exchange(before, limited.recomputed_ops));
  }
  EXPECT_LE(before, 2 * 64) << "no op runs a third time";
}

TEST(Recomputation, WhatIsCheapGoesFirst) {
  Sketch sketch;
  std::vector<ValueId> saved;
  ValueId x = sketch.input({1024, 256});
  for (int layer = 0; layer < 16; ++layer) {
    saved.push_back(sketch.matmul(x, sketch.weight({256, 256})));
    x = saved.emplace_back(sketch.relu(saved.back()));
  }
  sketch.builder.set_origin(-1, -1, true);
  for (auto value = saved.rbegin(); value != saved.rend(); ++value) {
    x = sketch.builder.emit("aten::atan2", {TensorArg{}, TensorArg{}}, {x, *value}, sketch.builder.type(x));
  }
  sketch.output(x);
  const SegmentPlan limited = plan_of(sketch.graph, {}, {.micro_batches = 1, .memory_limit = 30 * kMebibyte}).segment;
  int matmuls = 0;
  for_each_run<Compute>(limited.plan,
                        [&](const Compute& compute, auto&, int) { matmuls += compute.flops > 0 ? 1 : 0; });
  EXPECT_GT(limited.recomputed_ops, 0);
  EXPECT_EQ(matmuls, 16);
}

TEST(Limit, ARefusalNamesALimitThatWorks) {
  std::string text;
  try {
    plan_deep(kMebibyte);
  } catch (const Error& error) {
    text = error.what();
  }
  const std::string lead = "The smallest limit that would work is ";
  ASSERT_THAT(text, testing::AllOf(testing::HasSubstr(lead), testing::HasSubstr("blocks.*.linear")));
  const int64_t limit = std::stoll(text.substr(text.find(lead) + lead.size())) << 10;
  EXPECT_LE(plan_deep(limit).segment.peak_bytes(), limit);
  EXPECT_THAT([&] { plan_deep(limit, Recompute::kNever); }, fails_with("memory.recompute is never"));
}

TEST(Limit, MeasuredScratchReplacesTheEstimate) {
  auto peak = [](int64_t scratch) {
    Planner planner({}, {.micro_batches = 1, .memory_limit = 80 * kMebibyte},
                    [=](const Plan& ops, int64_t) { return std::vector(ops.stages[0].instructions.size(), scratch); });
    planner.add_segment(0, training_step(4096, 64, 64));
    const SegmentPlan& segment = planner.plan(0, std::vector<Placement>(65)).segment;
    EXPECT_EQ(segment.plan.stages[0].scratch_bytes, scratch);
    EXPECT_LE(segment.peak_bytes(), 80 * kMebibyte);
    return segment.recomputed_ops;
  };
  EXPECT_EQ(peak(kMebibyte), 0);
  EXPECT_GT(peak(40 * kMebibyte), 0);
}

TEST(Limit, APlanIsReplacedWhenTheScriptHoldsTooMuchForIt) {
  Planner planner({}, {.memory_limit = 80 * kMebibyte});
  planner.add_segment(0, training_step(4096, 64, 64));
  auto plan = [&](int64_t held) { return planner.plan(0, std::vector<Placement>(65), {held}).id; };
  EXPECT_EQ(plan(0), 0);
  EXPECT_EQ(plan(kMebibyte), 0);
  EXPECT_GE(planner.spare_bytes(planner.plans().at(plan(60 * kMebibyte))).at(0), 60 * kMebibyte);
  EXPECT_THAT([&] { plan(79 * kMebibyte); }, fails_with("held outside the step"));
}

}  // namespace
}  // namespace meshwright
