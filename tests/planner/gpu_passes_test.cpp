#include "ops/fused.h"
#include "ops/sources.h"
#include "tests/planning.h"

namespace meshwright {
namespace {

std::vector<std::string> op_names(const Plan& plan) {
  std::vector<std::string> names;
  for_each_run<Compute>(plan,
                        [&](const Compute& compute, const Stage&, int) { names.push_back(compute.op.name.text()); });
  return names;
}

TEST(GpuPasses, ANormalisationOfSixteenBitsStoresNeitherItsWideInputNorItsTerms) {
  Sketch sketch;
  GraphBuilder& build = sketch.builder;
  const ValueId narrow = sketch.input({512, 1024});
  sketch.graph.values[narrow].dtype = DType::kBFloat16;
  const ValueId wide = build.cast(narrow, DType::kFloat32);
  auto multiply = [&](ValueId a, ValueId b) {
    return build.emit("aten::mul.Tensor", {TensorArg{}, TensorArg{}}, {a, b}, build.type(wide));
  };
  const ValueId squares = build.emit("aten::sum.dim_IntList", {TensorArg{}, Ints{1}, true, {}}, {multiply(wide, wide)},
                                     {DType::kFloat32, {512, 1}});
  sketch.output(build.cast(multiply(wide, squares), DType::kBFloat16));

  const Plan plan = plan_of(sketch.graph, {}).segment.plan;
  EXPECT_THAT(op_names(plan), testing::ElementsAre(ops::Fused::kWithSums, ops::Fused::kPlain));
  EXPECT_LT(plan.stages[0].arena_bytes, build.type(wide).bytes());
  EXPECT_GT(plan_of(sketch.graph, unfused()).segment.plan.stages[0].arena_bytes, build.type(wide).bytes());
}

TEST(GpuPasses, ImagesStayChannelsLastBetweenConvolutions) {
  Sketch sketch;
  ValueId image = sketch.input({2, 8, 6, 6});
  for (int layer = 0; layer < 3; ++layer) {
    const std::vector<Arg> args = {TensorArg{}, TensorArg{}, TensorArg{}, Ints{1, 1}, Ints{1, 1},
                                   Ints{1, 1},  false,       Ints{0, 0},  int64_t{1}};
    const std::vector<ValueId> operands = {image, sketch.weight({8, 8, 3, 3}), kNoValue};
    image = sketch.relu(sketch.builder.emit("aten::convolution", args, operands, sketch.builder.type(image)));
  }
  sketch.output(image);

  auto later_inputs = [&](const Hardware& hardware) {
    const Plan plan = plan_of(sketch.graph, hardware).segment.plan;
    std::vector<Ints> strides;
    for_each_run<Compute>(plan, [&](const Compute& compute, const Stage&, int) {
      if (definition_of(compute.op).work == Work::kConvolution)
        strides.push_back(plan.buffers[compute.op.inputs[0]].strides);
    });
    return std::vector(strides.begin() + 1, strides.end());
  };
  EXPECT_EQ(later_inputs({}), std::vector(2, Ints{288, 1, 48, 8}));
  EXPECT_EQ(later_inputs(unfused()), std::vector(2, Ints()));
}

}  // namespace
}  // namespace meshwright
