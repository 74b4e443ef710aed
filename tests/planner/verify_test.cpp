#include "planner/verify.h"

#include "tests/support.h"

namespace meshwright {
namespace {

class Verifier : public testing::Test {
 protected:
  // Gathers a split input, and applies an op to it.
  Verifier() {
    const TensorType type{DType::kFloat32, {4}};
    program.buffers = {{type, {Sbp::split(0, 1, 4)}}, {type, {Sbp::broadcast()}}, {type, {Sbp::broadcast()}}};
    program.inputs = {{0, false, false}};
    program.instructions = {{Boxing{BoxingKind::kAllGather, 0, {{0, 1}}}},
                            {Wait{0}, {0}},
                            {Compute{{"aten::relu", {TensorArg{}}, {1}, {2}}}, {1}}};
    program.outputs = {{2}};
  }

  Plan plan() const {
    Plan both(2, program);
    both[1].rank = 1;
    return both;
  }
  void expect_refusal(const std::string& why) const {
    EXPECT_THAT([&] { verify(plan()); }, fails_with(why));
  }
  Op& op() { return std::get<Compute>(program.instructions[2].action).op; }

  Program program{Mesh{{2}}};
};

TEST_F(Verifier, AcceptsASoundPlan) { EXPECT_NO_THROW(verify(plan())); }

TEST_F(Verifier, RefusesAReadBeforeTheWrite) {
  op().inputs = {2};
  expect_refusal("read before it is written");
}

TEST_F(Verifier, RefusesAReadBeforeTheWait) {
  std::swap(program.instructions[1], program.instructions[2]);
  expect_refusal("before its collective is waited for");
}

TEST_F(Verifier, RefusesASecondWrite) {
  op().outputs = {1};
  expect_refusal("written twice");
}

TEST_F(Verifier, RefusesFreeingWhatACollectiveStillReads) {
  std::swap(program.instructions[0].dying, program.instructions[1].dying);
  expect_refusal("dies while a collective reads it");
}

TEST_F(Verifier, RefusesOverwritingAnInputThatTheScriptKeeps) {
  program.inputs[0].kept = true;
  expect_refusal("used after it died");
}

TEST_F(Verifier, RefusesACollectiveThatNeverEnds) {
  program.instructions.resize(1);
  expect_refusal("never waited for");
}

TEST_F(Verifier, RefusesTheWrongCollective) {
  std::get<Boxing>(program.instructions[0].action).kind = BoxingKind::kAllReduce;
  expect_refusal("all_reduce cannot turn f32[4] S(0:4) into f32[4] B");
}

TEST_F(Verifier, RefusesABroadcastResultFromASplitInput) {
  program.instructions[1].dying.clear();
  op().inputs = {0};
  expect_refusal("inputs that differ between ranks");
}

TEST_F(Verifier, RefusesRanksThatDisagreeOnACollective) {
  Plan both = plan();
  for (Buffer& buffer : both[1].buffers) buffer.type.shape = {8};
  EXPECT_THAT([&] { verify(both); }, fails_with("do not issue the same collectives"));
}

}  // namespace
}  // namespace meshwright
