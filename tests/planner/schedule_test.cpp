#include "planner/lowering/schedule.h"

#include "tests/support.h"

namespace meshwright {
namespace {

// For one of three stages, with four micro-batches.
std::string order_of(Schedule schedule, int stage) {
  const int weights = schedule == Schedule::kZeroBubble ? 3 : 2;
  std::vector<std::string> words;
  for (const Pass& pass :
       order_passes({{{0, 0, 0}, {0, 0, 1}, {1, 1, 2}, {2, 2, weights}, {3, 3, 3}}}, schedule, stage, 3, 4)) {
    words.push_back(concat("FBW"[pass.begin], pass.micro_batch));
  }
  return join(words, " ");
}

TEST(Schedule, GpipeRunsAllForwardPassesFirst) { EXPECT_EQ(order_of(Schedule::kGpipe, 1), "F0 F1 F2 F3 B0 B1 B2 B3"); }

TEST(Schedule, OneForwardOneBackwardRunsAheadByTheStagesThatFollow) {
  EXPECT_EQ(order_of(Schedule::kOneForwardOneBackward, 0), "F0 F1 F2 B0 F3 B1 B2 B3");
  EXPECT_EQ(order_of(Schedule::kOneForwardOneBackward, 2), "F0 B0 F1 B1 F2 B2 F3 B3");
}

TEST(Schedule, ZeroBubblePutsOffTheWeightGradientsOfLaterStages) {
  EXPECT_EQ(order_of(Schedule::kZeroBubble, 2), "F0 B0 F1 B1 F2 B2 W0 F3 B3 W1 W2 W3");
}

}  // namespace
}  // namespace meshwright
