#include "shim/recorder/tape/plan_cache.h"

#include "tests/support.h"

namespace meshwright {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Segment segment_of(size_t ops) { return {std::vector<CallPtr>(ops)}; }

TEST(PlanCache, ThoseUsedLongestAgoGoFirst) {
  PlanCache cache(2500);
  for (const size_t ops : {1000, 1001, 1000}) cache.use(segment_of(ops));
  EXPECT_THAT(cache.evict(-1), IsEmpty());
  cache.use(segment_of(1002));
  EXPECT_THAT(cache.evict(-1), ElementsAre(1));
  EXPECT_EQ(cache.use(segment_of(1001)).id, 3);
}

TEST(PlanCache, TheLatestAndTheSparedStayAtAnyBound) {
  PlanCache cache(0);
  cache.use(segment_of(1));
  cache.use(segment_of(2));
  cache.use(segment_of(3));
  EXPECT_THAT(cache.evict(0), ElementsAre(1));
  EXPECT_EQ(cache.use(segment_of(1)).id, 0);
  EXPECT_EQ(cache.use(segment_of(3)).id, 2);
}

}  // namespace
}  // namespace meshwright
