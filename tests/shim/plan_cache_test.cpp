#include "shim/recorder/plan_cache.h"

#include "tests/support.h"

namespace meshwright {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Segment segment_of(size_t ops) { return {std::vector<CallPtr>(ops)}; }

TEST(PlanCache, ThoseUsedLongestAgoGoFirst) {
  PlanCache cache(2500);
  for (const size_t ops : {1000, 1001, 1000}) cache.use(segment_of(ops));
  EXPECT_THAT(cache.evict(-1).segments, IsEmpty());
  cache.use(segment_of(1002));
  EXPECT_THAT(cache.evict(-1).segments, ElementsAre(1));
  EXPECT_EQ(cache.find(1), nullptr);
  EXPECT_EQ(cache.use(segment_of(1001)).id, 3);
}

TEST(PlanCache, TheLatestAndTheSparedStayAtAnyBound) {
  PlanCache cache(0);
  cache.use(segment_of(1));
  cache.use(std::vector<Move>(1)).plans[{}].id = 7;
  cache.use(segment_of(2));
  cache.use(segment_of(3));
  const Evicted evicted = cache.evict(0);
  EXPECT_THAT(evicted.segments, ElementsAre(2));
  EXPECT_THAT(evicted.moves, ElementsAre(7));
  EXPECT_NE(cache.find(0), nullptr);
  EXPECT_NE(cache.find(3), nullptr);
}

}  // namespace
}  // namespace meshwright
