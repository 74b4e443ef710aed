#include "planner/lowering/schedule.h"

#include "tests/support.h"

namespace meshwright {
namespace {

// For one of three stages. A second lap has small letters.
std::string order_of(Schedule schedule, int stage, int micro_batches = 4) {
  const int laps = schedule == Schedule::kInterleaved ? 2 : 1;
  std::array<Passage, kPhases> passages;
  auto fill = [&](Phase phase, int position) {
    passages.at(static_cast<size_t>(phase)) = {position, position, position + 1};
  };
  for (int lap = 0; lap < laps; ++lap)
    fill(later(Phase::kForward, lap), lap), fill(later(Phase::kBackward, lap), 2 + lap);
  if (schedule == Schedule::kZeroBubble) fill(Phase::kWeightGradients, 4);
  std::vector<std::string> words;
  for (const Pass& pass : order_passes(passages, schedule, stage, 3, micro_batches, laps))
    words.push_back(concat("FfBbW"[pass.begin], pass.micro_batch));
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

TEST(Schedule, InterleavingTakesAGroupThatFillsThePipelineThroughEachLap) {
  EXPECT_EQ(order_of(Schedule::kInterleaved, 2, 6),
            "F0 F1 F2 f0 B0 f1 B1 f2 B2 F3 b0 F4 b1 F5 b2 f3 B3 f4 B4 f5 B5 b3 b4 b5");
}

}  // namespace
}  // namespace meshwright
