#include "planner/planner.h"

#include "tests/planning.h"

namespace meshwright {
namespace {

using enum BoxingKind;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

TEST(Planner, SmallGradientsShareOneReduction) {
  std::vector<size_t> reductions;
  for_each_run<Boxing>(plan_of(training_step(4096, 32, 6), {1, 2}, {.data = 2}).segment.plan,
                       [&](const Boxing& boxing, auto&, int) {
                         if (boxing.kind >= kReduceScatter) reductions.push_back(boxing.conversions.size());
                       });
  EXPECT_THAT(reductions, ElementsAre(6));
}

// The planner verifies each plan that it makes.
TEST(Planner, AWeightEndsWhereItBeganInAnyRandomPlan) {
  for (int64_t seed = 0; seed < 300; ++seed) {
    const SegmentPlan segment = plan_of(training_step(6, 8, 4), {3, 4}, {.random_plan = seed}).segment;
    EXPECT_EQ(std::vector(segment.inputs.begin() + 1, segment.inputs.end()), segment.outputs);
  }
}

TEST(Planner, AnOpWithoutARuleRunsBroadcastAndIsReported) {
  Sketch sketch;
  const ValueId x = sketch.input({64, 64});
  sketch.output(sketch.builder.emit("aten::mystery", {TensorArg{}}, {x}, sketch.builder.type(x)));
  const Planned planned = plan_of(sketch.graph, {1, 2});
  EXPECT_THAT(planned.unsplit_ops, ElementsAre(Pair("aten::mystery", 1)));
  EXPECT_EQ(planned.segment.outputs[0].layout, Layout{Sbp::broadcast()});
}

TEST(Planner, AGpusMatmulTakesWholeTiles) {
  auto seconds = [](int64_t rows, int tile) {
    Hardware hardware;
    hardware.per_second = {.ops = 1e12, .cache_bytes = 1e18, .memory_bytes = 1e18};
    hardware.capabilities.matmul_tile = tile;
    return plan_of(training_step(rows, 65), hardware).segment.forecast.time.computing;
  };
  // Three of the five products have a row for each of the batch's, and two are square.
  EXPECT_NEAR(seconds(128, 64) / seconds(128, 0), (3 * 128.0 / 65 + 2 * 128.0 * 128 / 65 / 65) / 5, 0.1);
}

TEST(Planner, TheRanksWorkAddsUpInAnyLayout) {
  for (const Pins& pins :
       {Pins{.data = 1}, {.data = 5}, {.data = 33}, {.data = 3, .tensor = 2, .pipeline = 2, .micro_batches = 4}}) {
    const Plan plan = plan_of(training_step(70, 8), {*pins.data, pins.pipeline ? 4 : 1}, pins).segment.plan;
    int64_t flops = 0;
    for_each_run<Compute>(plan, [&](const Compute& compute, const Stage& stage, int micro_batch) {
      for (int rank = stage.mesh.first; stage.mesh.contains(rank); ++rank)
        flops += compute.share({rank, micro_batch, plan.micro_batches}).flops;
    });
    EXPECT_EQ(flops, 5 * 2 * 70 * 8 * 8) << *pins.data << " ranks divide the batch";
  }
}

TEST(MicroBatches, ThePlanHoldsTheChainOnceAndReducesEachGradientOnce) {
  auto plan = [](int micro_batches) {
    return plan_of(training_step(4096, 64, 3), {1, 2}, {.data = 2, .micro_batches = micro_batches, .zero = 0}).segment;
  };
  EXPECT_EQ(plan(2).plan.stages[0].instructions.size(), plan(64).plan.stages[0].instructions.size());
  EXPECT_EQ(count_conversions(plan(64).plan, {kAllReduce, kReduceScatter}), 3);
  EXPECT_LT(plan(64).plan.stages[0].arena_bytes, plan(1).plan.stages[0].arena_bytes / 4);
}

TEST(MicroBatches, AValueThatIsNeededWholeRulesThemOutWithANotice) {
  Sketch sketch;
  const ValueId x = sketch.matmul(sketch.input({8, 4}), sketch.weight({4, 4}));
  const ValueId mean =
      sketch.builder.emit("aten::mean.dim", {TensorArg{}, Ints{0}, true, {}}, {x}, {DType::kFloat32, {1, 4}});
  const ValueId centred =
      sketch.builder.emit("aten::sub.Tensor", {TensorArg{}, TensorArg{}, 1.0}, {x, mean}, sketch.builder.type(x));
  sketch.output(sketch.matmul(centred, sketch.weight({4, 4})));
  const Planned planned = plan_of(sketch.graph, {}, {.micro_batches = 4});
  EXPECT_EQ(planned.segment.plan.micro_batches, 1);
  EXPECT_THAT(planned.notices,
              ElementsAre(AllOf(HasSubstr("parallel.micro_batches is relaxed"), HasSubstr("needs the whole batch"))));
}

TEST(MicroBatches, AWeightThatIsRepeatedForEachRowDoesNotHideTheBatch) {
  Sketch sketch;
  const ValueId token = sketch.builder.expand(sketch.weight({1, 4}), {8, 4});
  const std::vector<Arg> args = {TensorArg{}, TensorArg{}, 1.0};
  const ValueId x =
      sketch.builder.emit("aten::add.Tensor", args, {sketch.input({8, 4}), token}, sketch.builder.type(token));
  sketch.output(sketch.matmul(x, sketch.weight({4, 4})));
  const Planned planned = plan_of(sketch.graph, {1, 2}, {.data = 2, .micro_batches = 4, .zero = 3});
  EXPECT_EQ(planned.segment.plan.micro_batches, 4);
  EXPECT_THAT(planned.notices, IsEmpty());
}

TEST(MicroBatches, TheyAreChosenWhenTheWholeBatchDoesNotFit) {
  const Graph graph = training_step(1 << 16, 256, 16);
  const int64_t whole = plan_of(graph, {1, 2}, {.data = 2}).segment.peak_bytes();
  const Planned planned = plan_of(graph, {1, 2, whole / 4}, {.data = 2});
  EXPECT_GT(planned.segment.plan.micro_batches, 1);
  EXPECT_LE(planned.segment.peak_bytes(), whole / 4);
  EXPECT_THAT(planned.notices, IsEmpty());
}

TEST(Zero, EachLevelHoldsLessThanTheOneBefore) {
  auto peak = [](int zero) {
    return plan_of(training_step(64, 2048, 48), {1, 8}, {.data = 8, .micro_batches = 2, .zero = zero})
        .segment.peak_bytes();
  };
  EXPECT_LE(peak(1), peak(0));
  EXPECT_LT(peak(2), 0.75 * static_cast<double>(peak(1)));
  EXPECT_LT(peak(3), 0.5 * static_cast<double>(peak(2)));
}

TEST(Zero, WeightsAreSplitWhenTheyDoNotFitWhole) {
  const int64_t weights = int64_t{48} * 2048 * 2048 * 4;
  const Planned planned = plan_of(training_step(64, 2048, 48), {1, 8, weights * 3 / 4}, {.data = 8});
  EXPECT_LE(planned.segment.peak_bytes(), weights * 3 / 4);
  EXPECT_GT(std::ranges::count_if(planned.segment.outputs, [](auto& at) { return at.layout[0].is_split(); }), 12);
}

std::vector<int> first_ranks_of_weights(const Planned& planned) {
  std::vector<int> ranks;
  for (const Placement& placement : planned.segment.outputs) ranks.push_back(placement.mesh.first);
  return ranks;
}

TEST(Pipeline, EqualLayersAreDealtEvenlyAndOnlyActivationsCross) {
  const Planned planned = plan_of(training_step(64, 256, 8), {4, 1}, {.pipeline = 4, .micro_batches = 8});
  EXPECT_THAT(first_ranks_of_weights(planned), ElementsAre(0, 0, 1, 1, 2, 2, 3, 3));
  EXPECT_EQ(planned.segment.forecast.stages[1].sent_bytes, 2 * 64 * 256 * 4);
}

TEST(Pipeline, ItIsChosenOverASlowLinkAndNotOverAFastOne) {
  auto stages = [](double bytes_per_second) {
    return plan_of(training_step(1024, 1024, 16), {.nodes = 2, .between_nodes = {50e-6, bytes_per_second, 1}})
        .segment.plan.stages.size();
  };
  EXPECT_EQ(stages(3e7), 2);
  EXPECT_EQ(stages(1e10), 1);
}

TEST(Pipeline, SchedulesTradeMemoryAndIdleTime) {
  auto plan = [](Schedule schedule) {
    return plan_of(training_step(4096, 256, 16), {1, 4}, {.pipeline = 4, .micro_batches = 16, .schedule = schedule})
        .segment;
  };
  EXPECT_LT(plan(Schedule::kOneForwardOneBackward).peak_bytes(),
            0.75 * static_cast<double>(plan(Schedule::kGpipe).peak_bytes()));
  EXPECT_LT(plan(Schedule::kZeroBubble).forecast.time.idle,
            0.75 * plan(Schedule::kOneForwardOneBackward).forecast.time.idle);
}

TEST(Pipeline, TooFewLayersRelaxThePinWithANotice) {
  const Planned planned = plan_of(training_step(64, 64, 3), {4, 1}, {.pipeline = 4});
  EXPECT_EQ(planned.segment.plan.stages.size(), 2);
  EXPECT_THAT(planned.notices, ElementsAre(HasSubstr("parallel.pipeline is relaxed for one graph: it has 3 layers")));
}

TEST(Pipeline, PinnedModulesGoToTheirStages) {
  Graph graph = training_step(64, 64, 6);
  graph.modules[1].stage = 1;
  graph.modules[4].stage = 1;
  EXPECT_THAT(first_ranks_of_weights(plan_of(graph, {3, 1})), ElementsAre(0, 1, 1, 1, 1, 2));
}

TEST(Pipeline, StagesPinnedAgainstTheFlowAreRefused) {
  Graph graph = training_step(64, 64, 4);
  graph.modules[1] = {"blocks.1", 1, "job.yaml:3: modules.\"blocks.1\".stage"};
  graph.modules[2] = {"blocks.2", 0, "job.yaml:4: modules.\"blocks.2\".stage"};
  EXPECT_THAT(
      [&] {
        plan_of(graph, {2, 1});
      },
      fails_with("job.yaml:4: modules.\"blocks.2\".stage puts 'blocks.2' on stage 0, but it runs after 'blocks.1'"));
}

TEST(Planner, ALaterGraphRunsOnTheWeightsWhereTheyLie) {
  Planner planner({2, 2}, {.tensor = 2, .pipeline = 2});
  planner.add_segment(0, training_step(64, 64, 4));
  std::vector<Placement> placements = planner.plan(0, std::vector<Placement>(5)).segment.inputs;
  placements[0] = {};

  Sketch sketch;
  ValueId x = sketch.input({10, 64});
  for (int layer = 0; layer < 4; ++layer) x = sketch.relu(sketch.matmul(x, sketch.weight({64, 64})));
  sketch.output(x);
  for (size_t index = 1; index < 5; ++index) sketch.graph.inputs[index].source = GraphInput::Source::kResident;
  planner.add_segment(1, sketch.graph);
  const SegmentPlan& evaluation = planner.plan(1, placements).segment;
  EXPECT_TRUE(std::equal(placements.begin() + 1, placements.end(), evaluation.inputs.begin() + 1));
  EXPECT_LT(evaluation.forecast.stages[0].sent_bytes, 64 * 64 * 4);
}

}  // namespace
}  // namespace meshwright
