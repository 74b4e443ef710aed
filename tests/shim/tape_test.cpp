#include "shim/recorder/tape/tape.h"
#include "ir/graph_text.h"

#include "shim/recorder/tape/module_log.h"
#include "tests/support.h"

namespace meshwright {
namespace {

using Tensor = std::unique_ptr<Cell>;

// Records one binary op on tensors of 400 bytes, and keeps the segments instead of running them.
class Recording : public testing::Test {
 protected:
  Recording() { call.operands.assign(2, {geometry, geometry}); }

  void start(int64_t activation_bytes) {
    tape.emplace(
        [this](const Cut& cut) {
          segments.push_back(cut.segment);
          modes.push_back(cut.math);
          return cut.complete_before;
        },
        [=](int64_t, bool) { return activation_bytes; }, INT32_MAX);
  }
  Tensor input() const {
    auto tensor = std::make_unique<Cell>();
    tensor->assign(std::make_shared<Value>(geometry), geometry);
    return tensor;
  }
  Tensor weight() const {
    Tensor tensor = input();
    tensor->mark_weight();
    return tensor;
  }
  void write(const Tensor& target, const Tensor& a, const Tensor& b) {
    const auto node = std::make_shared<Node>();
    node->call = CallPtr(CallPtr(), &call);
    node->scope = scope;
    node->math = math;
    node->note.differentiable = differentiable;
    node->inputs = {a->value(), b->value()};
    target->assign(std::make_shared<Value>(geometry), geometry);
    tape->append(node, {target->value()});
  }
  Tensor op(const Tensor& a, const Tensor& b) {
    auto result = std::make_unique<Cell>();
    write(result, a, b);
    return result;
  }

  GeometryPtr geometry = intern(Geometry::row_major({DType::kFloat32, {100}}));
  Call call;
  Scope scope;
  MathMode math;
  bool differentiable = true;
  std::optional<Tape> tape;
  std::vector<Segment> segments;
  std::vector<MathMode> modes;
};

TEST_F(Recording, OnlyHeldValuesAreOutputsAndDroppedWorkIsNotRun) {
  start(0);
  const Tensor w = weight();
  op(w, w);
  const Tensor kept = op(op(w, input()), w);
  tape->flush();
  ASSERT_EQ(segments.size(), 1);
  EXPECT_EQ(segments[0].steps.size(), 2);
  EXPECT_EQ(segments[0].outputs.size(), 1);
  EXPECT_TRUE(segments[0].inputs[0].kept);
  EXPECT_FALSE(segments[0].inputs[1].kept);
}

TEST_F(Recording, AnUpdatedWeightMayBeOverwrittenAndStepsRepeat) {
  start(0);
  const Tensor w = weight();
  for (int step = 0; step < 2; ++step) {
    write(w, w, op(w, input()));
    tape->flush();
  }
  EXPECT_FALSE(segments[0].inputs[0].kept);
  EXPECT_EQ(segments[0].inputs[0].successor, 0);
  EXPECT_EQ(segments[0], segments[1]);
}

TEST_F(Recording, ARunIsAsPreciseAsItsStrictestOpAndNoStricter) {
  constexpr MathMode kLoose{.tf32_matmuls = true};
  constexpr MathMode kStrict{
      .tf32_convolutions = false, .narrow_half_sums = false, .narrow_bfloat_sums = false, .deterministic = true};
  start(0);
  const Tensor w = weight();
  for (const MathMode& in_the_middle : {kStrict, kLoose}) {
    for (const MathMode& each : {kLoose, in_the_middle, kLoose}) {
      math = each;
      write(w, w, w);
    }
    math = kStrict;
    op(w, w);
    tape->flush();
  }
  EXPECT_EQ(modes, (std::vector{kStrict, kLoose}));
}

TEST_F(Recording, AReadKeepsActivationsThatFit) {
  start(400);
  const Tensor w = weight();
  const Tensor activation = op(w, input());
  const Tensor loss = op(activation, activation);
  tape->compute(loss->value());
  write(w, w, activation);
  tape->flush();
  EXPECT_EQ(segments[0].outputs.size(), 2);
  EXPECT_EQ(segments[1].steps.size(), 1);
}

TEST_F(Recording, AReadDefersActivationsThatDoNotFitAndTheNextSegmentRemakesThem) {
  start(399);
  const Tensor w = weight();
  const Tensor activation = op(w, input());
  const Tensor loss = op(activation, activation);
  tape->compute(loss->value());
  write(w, w, activation);
  tape->flush();
  EXPECT_EQ(segments[0].outputs.size(), 1);
  EXPECT_TRUE(segments[0].inputs[1].kept) << "the recipe still needs its input";
  EXPECT_EQ(segments[1].steps.size(), 2);
  EXPECT_FALSE(segments[1].inputs[0].kept) << "the old weight is free once the recipe has run";
}

TEST_F(Recording, ACacheThatIsTooLargeToKeepIsMadeAgainOnlyOnce) {
  start(0);
  const Tensor w = weight();
  differentiable = false;
  const Tensor prompt = input();
  Tensor cache = op(prompt, w);
  for (int token = 0; token < 5; ++token) {
    const Tensor scores = op(cache, w);
    tape->compute(scores->value());
    cache = op(cache, w);
  }
  std::vector<size_t> steps;
  for (const Segment& segment : segments) steps.push_back(segment.steps.size());
  EXPECT_THAT(steps, testing::ElementsAre(2, 3, 2, 2, 2));
}

TEST_F(Recording, AQuestionAboutTheInputsLeavesTheStepWhole) {
  start(0);
  const Tensor mask = input();
  const Tensor activation = op(weight(), mask);
  tape->compute(op(mask, mask)->value());
  EXPECT_EQ(segments.at(0).steps.size(), 1);
  EXPECT_NE(activation->value()->producer, nullptr);
}

TEST_F(Recording, ALoopOfBackwardPassesRepeatsOneSegment) {
  start(0);
  const Tensor w = weight();
  const Tensor gradient = input();
  for (int pass = 0; pass < 4; ++pass) {
    Tensor activation = op(w, input());
    tape->begin_backward();
    write(gradient, gradient, activation);
    activation.reset();
    tape->end_backward();
  }
  ASSERT_EQ(segments.size(), 3);
  EXPECT_EQ(segments[0].steps.size(), 2);
  EXPECT_EQ(segments[0], segments[2]);
}

TEST_F(Recording, AnEndlessChainIsCutAndCanBeDroppedWithoutRecursion) {
  start(0);
  Tensor total = input();
  for (int turn = 0; turn < 140'000; ++turn) {
    tape->limit_length();
    write(total, total, total);
  }
  total.reset();
  EXPECT_EQ(segments.size(), 2);
}

TEST_F(Recording, AModuleAndItsStageArePartOfASegment) {
  start(0);
  call = {{"aten::mul.Tensor", {TensorArg{}, TensorArg{}}}, call.operands, {geometry}};
  for (const int stage : {0, 0, 1}) {
    scope = {intern(Module{"body", stage, "here"}), true};
    const Tensor inside = op(input(), input());
    scope = {};
    const Tensor outside = op(inside, inside);
    tape->flush();
  }
  EXPECT_EQ(segments[0], segments[1]);
  EXPECT_NE(segments[0], segments[2]);
  const Graph graph = build_graph(segments[2]);
  EXPECT_THAT(graph.modules, testing::ElementsAre(Module{"body", 1, "here"}));
  EXPECT_TRUE(graph.ops.at(0).module == 0 && graph.ops[0].backward);
  EXPECT_TRUE(graph.ops.at(1).module == -1 && !graph.ops[1].backward);
}

TEST(Geometries, ThoseThatNothingUsesAreFreed) {
  const GeometryPtr kept = intern(Geometry{DType::kFloat32, {1}, {1}, -1});
  const std::weak_ptr dropped = intern(Geometry{DType::kFloat32, {1}, {1}, -2});
  for (int64_t offset = 0; offset < 10'000; ++offset) intern(Geometry{DType::kFloat32, {1}, {1}, offset});
  EXPECT_TRUE(dropped.expired());
  EXPECT_EQ(intern(*kept), kept);
}

TEST(ModuleLog, ThreadsAreKeptApartAndTheOldestChangesForgotten) {
  const Module a;
  const Module b;
  ModuleLog log(3);
  log.note(1, 5, &a);
  log.note(2, 5, &b);
  log.note(1, 9, nullptr);
  EXPECT_EQ(log.find(1, 8), &a);
  EXPECT_EQ(log.find(1, 9), nullptr);
  EXPECT_EQ(log.find(2, 8), &b);
  log.note(1, 9, &a);
  EXPECT_EQ(log.find(2, 4), nullptr);
  log.note(1, 12, &b);
  EXPECT_EQ(log.find(1, 8), nullptr);
  EXPECT_EQ(log.find(1, 9), &a);
}

std::string view_text(const Shape& base, const Geometry& view) {
  Sketch sketch;
  read_view(sketch.builder, sketch.input(base), Geometry::row_major({DType::kFloat32, base}), view);
  return to_text(sketch.graph);
}

TEST(Views, TheKeysOfAFusedProjectionAreASliceWithASplittableBlock) {
  EXPECT_EQ(view_text({144, 180}, {DType::kFloat32, {9, 5, 16, 12}, {2880, 12, 180, 1}, 60}),
            "input %0 : f32[144,180]\n"
            "%1 = meshwright::reshape(%0) : f32[144,3,60]\n"
            "%2 = meshwright::slice(%1, 1, 1, 1) : f32[144,1,60]\n"
            "%3 = meshwright::reshape(%2) : f32[9,16,5,12]\n"
            "%4 = meshwright::permute(%3, [0,2,1,3]) : f32[9,5,16,12]\n");
}

TEST(Views, OverlappingWindowsStayStrided) {
  EXPECT_THAT(view_text({10}, {DType::kFloat32, {8, 3}, {1, 1}}), testing::HasSubstr("meshwright::strided"));
}

TEST(ModuleLog, OnlyStepsThatCallModulesAgeIt) {
  const Module* module = intern(Module{"old"});
  ModuleLog log(1000);
  log.note(1, 0, module);
  for (int step = 0; step < 100; ++step) log.end_step();
  EXPECT_EQ(log.find(1, 0), module);
  for (int step = 1; step < 100; ++step) {
    log.note(1, step, module);
    log.end_step();
  }
  EXPECT_EQ(log.find(1, 0), nullptr);
  EXPECT_EQ(log.find(1, 90), module);
}

}  // namespace
}  // namespace meshwright
