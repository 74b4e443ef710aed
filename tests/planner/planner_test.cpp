#include "planner/planner.h"

#include "planner/rewrite.h"
#include "planner/schedule.h"
#include "tests/support.h"

namespace meshwright {
namespace {

using testing::ElementsAre;
using testing::Pair;

TEST(Rewrite, AMeanShowsItsSum) {
  Sketch sketch;
  const ValueId x = sketch.input({4, 6});
  sketch.output(sketch.builder.emit("aten::mean.dim", {TensorArg{}, Ints{-1}, false, {}}, {x}, {DType::kFloat32, {4}}));
  EXPECT_EQ(concat(rewrite(sketch.graph)),
            "input %0 : f32[4,6]\n"
            "%2 = aten::sum.dim_IntList(%0, [1], true, none) : f32[4,1]\n"
            "%3 = aten::div.Scalar(%2, 6) : f32[4,1]\n"
            "%4 = meshwright::reshape(%3) : f32[4]\n"
            "output %4\n");
}

// Makes three gradients of 400 bytes, and then reduces each just before it is used.
Program late_reductions() {
  Program program{Mesh{{2}}};
  for (const Sbp state : {Sbp::partial(), Sbp::broadcast(), Sbp::broadcast()}) {
    program.buffers.insert(program.buffers.end(), 3, {{DType::kFloat32, {100}}, {state}});
  }
  for (BufferId id = 0; id < 3; ++id) program.instructions.push_back({Compute{{"make", {}, {}, {id}}}});
  for (BufferId id = 0; id < 3; ++id) {
    program.instructions.push_back({Boxing{BoxingKind::kAllReduce, 0, {{id, id + 3}}}});
    program.instructions.push_back({Compute{{"use", {TensorArg{}}, {id + 3}, {id + 6}}}});
  }
  return program;
}

TEST(Schedule, AFullBucketLeavesEarlyAndIsAwaitedLate) {
  EXPECT_EQ(concat(schedule(late_reductions(), 800)),
            "0: %0 = make() : f32[100] P(sum)\n"
            "1: %1 = make() : f32[100] P(sum)\n"
            "2: all_reduce %0->%3 f32[100] B %1->%4 f32[100] B\n"
            "3: %2 = make() : f32[100] P(sum)\n"
            "4: wait 2\n"
            "5: %6 = use(%3) : f32[100] B\n"
            "6: %7 = use(%4) : f32[100] B\n"
            "7: all_reduce %2->%5 f32[100] B\n"
            "8: wait 7\n"
            "9: %8 = use(%5) : f32[100] B\n");
}

TEST(Planner, SmallGradientsShareOneReduction) {
  const Program program = SegmentPlanner(training_step(4096, 32, 6), {2}, {.data = 2}).plan(Placements(7)).plan[0];
  std::vector<size_t> reductions;
  for (const Instruction& instruction : program.instructions) {
    const auto* boxing = std::get_if<Boxing>(&instruction.action);
    if (boxing != nullptr && boxing->kind >= BoxingKind::kReduceScatter)
      reductions.push_back(boxing->conversions.size());
  }
  EXPECT_THAT(reductions, ElementsAre(6));
}

TEST(Planner, AWeightEndsWhereItBegan) {
  for (int64_t seed = 0; seed < 20; ++seed) {
    const Program program = SegmentPlanner(training_step(6, 8), {3}, {.random_plan = seed}).plan(Placements(3)).plan[0];
    for (size_t weight = 0; weight < 2; ++weight) {
      EXPECT_EQ(program.buffers[program.inputs[weight + 1].buffer], program.buffers[program.outputs[weight].buffer]);
    }
  }
}

TEST(Planner, WeightsThatLieElsewhereAreMovedWithoutANewSearch) {
  SegmentPlanner planner(training_step(16, 4096), {2}, {});
  const Planned first = planner.plan(Placements(3));
  const Planned second = planner.plan({std::nullopt, Sbp::broadcast(), Sbp::broadcast()});
  EXPECT_TRUE(first.searched);
  EXPECT_FALSE(second.searched);
  EXPECT_EQ(first.plan[0].buffers[first.plan[0].outputs[0].buffer],
            second.plan[0].buffers[second.plan[0].outputs[0].buffer]);
}

TEST(Planner, AnOpWithoutARuleRunsBroadcastAndIsReported) {
  Sketch sketch;
  const ValueId x = sketch.input({64, 64});
  sketch.output(sketch.builder.emit("aten::mystery", {TensorArg{}}, {x}, sketch.builder.type(x)));
  const Planned planned = SegmentPlanner(sketch.graph, {2}, {.random_plan = 1}).plan(Placements(1));
  EXPECT_THAT(planned.summary.unsplit_ops, ElementsAre(Pair("aten::mystery", 1)));
  EXPECT_EQ(planned.plan[0].buffers[planned.plan[0].outputs[0].buffer].layout, Layout{Sbp::broadcast()});
}

TEST(Planner, TheRanksWorkAddsUpOnAMeshOfAnySize) {
  for (const int ranks : {1, 2, 5, 33}) {
    int64_t flops = 0;
    for (const Program& program :
         SegmentPlanner(training_step(70, 8), {ranks}, {.data = ranks}).plan(Placements(3)).plan) {
      for (const Instruction& instruction : program.instructions) {
        if (const auto* compute = std::get_if<Compute>(&instruction.action)) flops += compute->flops;
      }
    }
    EXPECT_EQ(flops, 5 * 2 * 70 * 8 * 8) << ranks << " ranks";
  }
}

}  // namespace
}  // namespace meshwright
