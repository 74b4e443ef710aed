#include "shim/recorder/tape/steps.h"

#include "tests/support.h"

namespace meshwright {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

// Each segment takes the first output of the one before it.
class Laps : public testing::Test {
 protected:
  std::optional<StepTrace> lap(const std::vector<int64_t>& segments) {
    for (const int64_t segment : segments) finder.note_run(segment, 0, {std::exchange(last, {segment, 0, true})});
    return finder.end_lap();
  }

  StepFinder finder;
  StepTrace::Port last;
};

TEST_F(Laps, AStepIsGivenOnceWhenItHasComeTwice) {
  EXPECT_FALSE(lap({0, 1}));
  EXPECT_FALSE(lap({2, 3, 3, 3, 4}));
  const std::optional<StepTrace> step = lap({2, 3, 3, 3, 4});
  ASSERT_TRUE(step);
  EXPECT_THAT(step->segments, ElementsAre(FieldsAre(2, 1, 0), FieldsAre(3, 3, 0), FieldsAre(4, 1, 0)));
  EXPECT_EQ(step->links.size(), 4);  // The last leads back to the first, and the middle one to itself.
  EXPECT_FALSE(lap({2, 3, 3, 3, 4}));
}

TEST_F(Laps, TwoOptimizersThatTakeTurnsAreOneStep) {
  for (const int64_t segment : {0, 1, 0}) EXPECT_FALSE(lap({segment}));
  EXPECT_EQ(lap({1}).value().segments.size(), 2);
  EXPECT_FALSE(lap({0}));
}

}  // namespace
}  // namespace meshwright
