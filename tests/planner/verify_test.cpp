#include "planner/verify/verify.h"

#include "tests/planning.h"

namespace meshwright {
namespace {

class Verifier : public testing::Test {
 protected:
  // Gathers a split input, and applies an op to it.
  Verifier() {
    const TensorType type{DType::kFloat32, {4}};
    const Mesh mesh{{2}};
    for (const Sbp state : {Sbp::split(0, 1, 4), Sbp::broadcast(), Sbp::broadcast()})
      plan.buffers.push_back({type, {state}, mesh});
    plan.inputs = {{0, false, false}};
    plan.stages.push_back({mesh, {}, {{0, 3}}});
    instructions() = {{Boxing{BoxingKind::kAllGather, 0, {{0, 1}}}},
                      {Wait{0}, {0}},
                      {Compute{{"aten::relu", {TensorArg{}}, {1}, {2}}}, {1}}};
    plan.outputs = {{2}};
  }

  void expect_refusal(const std::string& why) const {
    EXPECT_THAT([&] { verify(plan); }, fails_with(why));
  }
  std::vector<Instruction>& instructions() { return plan.stages[0].instructions; }
  Op& op() { return std::get<Compute>(instructions()[2].action).op; }
  void use_pipeline() {
    plan = plan_of(training_step(8, 8, 4), {2, 1},
                   {.pipeline = 2, .micro_batches = 4, .schedule = Schedule::kOneForwardOneBackward})
               .segment.plan;
  }

  Plan plan;
};

TEST_F(Verifier, AcceptsASoundPlan) { EXPECT_NO_THROW(verify(plan)); }

TEST_F(Verifier, RefusesAReadBeforeTheWrite) {
  op().inputs = {2};
  expect_refusal("read before it is written");
}

TEST_F(Verifier, RefusesAReadBeforeTheWait) {
  std::swap(instructions()[1], instructions()[2]);
  expect_refusal("before its collective is waited for");
}

TEST_F(Verifier, RefusesASecondWrite) {
  op().outputs = {1};
  expect_refusal("written twice");
}

TEST_F(Verifier, RefusesFreeingWhatACollectiveStillReads) {
  std::swap(instructions()[0].dying, instructions()[1].dying);
  expect_refusal("dies while a collective reads it");
}

TEST_F(Verifier, RefusesOverwritingAnInputThatTheScriptKeeps) {
  plan.inputs[0].kept = true;
  expect_refusal("used after it died");
}

TEST_F(Verifier, RefusesACollectiveThatNeverEnds) {
  plan.stages[0].passes = {{0, 1}};
  expect_refusal("never waited for");
}

TEST_F(Verifier, RefusesTheWrongCollective) {
  std::get<Boxing>(instructions()[0].action).kind = BoxingKind::kAllReduce;
  expect_refusal("all_reduce cannot turn f32[4] S(0:4) into f32[4] B");
}

TEST_F(Verifier, RefusesABroadcastResultFromASplitInput) {
  instructions()[1].dying.clear();
  op().inputs = {0};
  expect_refusal("inputs that differ between ranks");
}

TEST_F(Verifier, RefusesStagesThatWaitForEachOther) {
  use_pipeline();
  // The second stage now wants all forward passes before it gives the first a gradient.
  std::ranges::stable_sort(plan.stages[1].passes, {}, [&](const Pass& pass) {
    auto is_backward = [](const Instruction& each) {
      const auto* compute = std::get_if<Compute>(&each.action);
      return compute != nullptr && compute->op.backward;
    };
    const std::vector<Instruction>& all = plan.stages[1].instructions;
    return std::any_of(all.begin(), all.begin() + pass.end, is_backward);
  });
  expect_refusal("wait for each other");
}

TEST_F(Verifier, RefusesSendsInTheOrderInWhichEachStageBeginsThem) {
  use_pipeline();
  for (Stage& stage : plan.stages) {
    stage.send_order.clear();
    for (Cursor at(stage, plan.micro_batches); !at.done(); at.advance()) {
      const auto* boxing = std::get_if<Boxing>(&at.instruction().action);
      if (boxing != nullptr && boxing->joins_stages()) stage.send_order.push_back(boxing->lane);
    }
  }
  expect_refusal("in different orders");
}

TEST_F(Verifier, RefusesAnOrderThatHoldsBackASendThatIsNeeded) {
  use_pipeline();
  for (Stage& stage : plan.stages) std::ranges::reverse(stage.send_order);
  expect_refusal("that its order holds back");
}

TEST_F(Verifier, RefusesAMissingMicroBatch) {
  use_pipeline();
  for (Stage& stage : plan.stages) std::erase_if(stage.passes, [](const Pass& pass) { return pass.micro_batch == 1; });
  expect_refusal("accumulated out of order");
}

TEST_F(Verifier, RefusesASendWhoseEndsDisagree) {
  use_pipeline();
  for (Instruction& instruction : plan.stages[1].instructions) {
    if (auto* boxing = std::get_if<Boxing>(&instruction.action)) boxing->axis = 1;
  }
  expect_refusal("disagree");
}

}  // namespace
}  // namespace meshwright
