#include "autoparallel/search/search.h"

#include "ops/fused.h"
#include "ops/sources.h"
#include "tests/planning.h"

namespace meshwright {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Of the first op with this name.
Layout input_layout(const Planned& planned, const std::string& name, size_t input) {
  const Plan& plan = planned.segment.plan;
  for (const Instruction& instruction : plan.stages[0].instructions) {
    const auto* compute = std::get_if<Compute>(&instruction.action);
    if (compute != nullptr && compute->op.name.text() == name) return plan.buffers[compute->op.inputs[input]].layout;
  }
  fail("the plan has no ", name);
}

Sbp first_rows(const Planned& planned) { return input_layout(planned, "aten::mm", 0)[0]; }
Sbp first_weight(const Planned& planned) { return input_layout(planned, "aten::mm", 1)[0]; }

TEST(Search, ManyRowsAndSmallWeightsAreSplitByBatch) {
  EXPECT_EQ(first_rows(plan_of(training_step(8192, 128), {1, 2})), Sbp::split(0, 1, 8192));
}

TEST(Search, FewRowsAndLargeWeightsAreSplitWithinTheWeights) {
  EXPECT_TRUE(first_weight(plan_of(training_step(16, 4096), {1, 2})).is_split());
}

TEST(Search, WorkIsNotDividedOverALinkThatCostsMoreThanItSaves) {
  const Planned planned = plan_of(training_step(64, 64), {.nodes = 2, .between_nodes = {1, 1e3}});
  EXPECT_EQ(planned.segment.forecast.stages[0].sent_bytes, 0);
  EXPECT_THAT(planned.summary, HasSubstr("more devices will not help"));
}

TEST(Search, TheDataPinOverridesTheCosts) {
  const Planned planned = plan_of(training_step(16, 4096), {1, 2}, {.data = 2});
  EXPECT_EQ(first_rows(planned), Sbp::split(0, 1, 16));
  EXPECT_THAT(planned.notices, IsEmpty());
}

TEST(Search, TheTensorPinOverridesTheCostsAndKeepsTheWeightsSplit) {
  const Planned planned = plan_of(training_step(8192, 128), {1, 2}, {.tensor = 2});
  EXPECT_TRUE(first_weight(planned).is_split());
  EXPECT_TRUE(planned.segment.inputs[1].layout[0].is_split() && planned.segment.inputs[2].layout[0].is_split());
}

TEST(Search, TheDataPinIsRelaxedForOneRowWithANotice) {
  EXPECT_THAT(plan_of(training_step(1, 64), {1, 2}, {.data = 2}).notices,
              ElementsAre(HasSubstr("parallel.data is relaxed")));
}

TEST(Search, TheTensorAxisStaysInsideTheNodes) {
  const Planned planned = plan_of(training_step(512, 2048, 4), {2, 2}, {.data = 2, .tensor = 2});
  const Layout weight = input_layout(planned, "aten::mm", 1);
  EXPECT_TRUE(weight[0].is_broadcast() && weight[1].is_split());
}

TEST(Search, ADataAxisAcrossNodesReducesWithinThemFirst) {
  Hardware hardware{2, 4};
  hardware.between_nodes.bytes_per_second = 1e8;
  const Planned planned = plan_of(training_step(1 << 16, 1024), hardware, {.data = 8});
  EXPECT_THAT(planned.segment.plan.stages[0].mesh.axes, ElementsAre(2, 4));
}

TEST(Search, AWideVocabularyIsSplitThroughItsTableAndItsLoss) {
  constexpr int64_t kWords = 1 << 17;
  Sketch sketch;
  const ValueId ids = sketch.input({32});
  sketch.graph.values[ids].dtype = DType::kInt64;
  const ValueId table = sketch.weight({kWords, 64});
  const ValueId rows = sketch.builder.emit("aten::embedding", {TensorArg{}, TensorArg{}, int64_t{-1}, false, false},
                                           {table, ids}, {DType::kFloat32, {32, 64}});
  const ValueId scores = sketch.matmul(rows, sketch.transpose(table));
  const ValueId logs = sketch.builder.emit("aten::_log_softmax", {TensorArg{}, int64_t{1}, false}, {scores},
                                           sketch.builder.type(scores));
  const std::vector<ValueId> results = {sketch.graph.add_value({}), sketch.graph.add_value({})};
  sketch.builder.append({"aten::nll_loss_forward",
                         {TensorArg{}, TensorArg{}, TensorArg{}, int64_t{1}, int64_t{-100}},
                         {logs, ids, kNoValue},
                         results});
  sketch.output(results[0]);

  const Planned planned = plan_of(sketch.graph, {1, 4});
  EXPECT_EQ(input_layout(planned, "aten::embedding", 0), Layout{Sbp::split(0, 1, kWords)});
  EXPECT_EQ(input_layout(planned, "aten::nll_loss_forward", 0), Layout{Sbp::split(1, 1, kWords)});
  EXPECT_LT(planned.segment.forecast.stages[0].sent_bytes, 1 << 16);
}

TEST(Search, TheBatchIsTheOutermostFactorEvenIfTimeIsMetFirst) {
  Sketch sketch;
  const ValueId positions = sketch.relu(sketch.input({16, 6}));
  const ValueId x = sketch.input({8, 16, 6});
  const ValueId sum =
      sketch.builder.emit("aten::add.Tensor", {TensorArg{}, TensorArg{}, 1.0}, {x, positions}, sketch.builder.type(x));
  sketch.output(sketch.matmul(sketch.builder.reshape(sum, {128, 6}), sketch.weight({6, 7})));
  EXPECT_EQ(first_rows(plan_of(sketch.graph, {1, 2}, {.data = 2})), Sbp::split(0, 1, 8));
}

TEST(Search, RepeatedLayersAreOneChoice) {
  auto nodes = [](int layers) {
    const Graph graph = training_step(8, 8, layers);
    return StepAnalysis(join_segments({{&graph, 1, std::vector<Placement>(graph.inputs.size())}}), 2, true)
        .ties.nodes.size();
  };
  EXPECT_EQ(nodes(10), nodes(100));
}

TEST(Search, RandomPlansFollowTheirSeed) {
  auto plan = [](int64_t seed) { return plan_of(training_step(6, 8, 4), {2, 2}, {.random_plan = seed}).segment.plan; };
  EXPECT_EQ(plan(1), plan(1));
  EXPECT_NE(plan(1), plan(2));
}

}  // namespace
}  // namespace meshwright
