#include "tests/planning.h"

namespace meshwright {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Key;

// Plans training steps of one model, each on the weights where the one before has left them.
class Shapes {
 public:
  Shapes(const Hardware& hardware, const Pins& pins) : planner(hardware, pins) {}

  const Planned& plan(int64_t rows, int layers = 4) {
    const Graph graph = training_step(rows, 64, layers);
    placements_.resize(graph.inputs.size());
    planner.add_segment(next_segment_, graph);
    const Planned& planned = planner.plan(next_segment_++, placements_);
    std::ranges::copy(planned.segment.outputs, placements_.begin() + 1);
    return planned;
  }

  Planner planner;

 private:
  std::vector<Placement> placements_;
  int64_t next_segment_ = 0;
};

TEST(CachedStrategy, ANewShapeKeepsTheLayoutWithoutASearch) {
  for (const Pins& pins : {Pins{}, {.data = 4}, {.tensor = 4}, {.data = 2, .pipeline = 2, .micro_batches = 4}}) {
    Shapes shapes({2, 2}, pins);
    const Planned& first = shapes.plan(512);
    EXPECT_TRUE(first.searched);
    for (const int64_t rows : {511, 1000, 77}) {
      const Planned& later = shapes.plan(rows);
      EXPECT_FALSE(later.searched) << rows;
      EXPECT_EQ(later.segment.outputs, first.segment.outputs);
      EXPECT_EQ(later.segment.plan.micro_batches, first.segment.plan.micro_batches);
      EXPECT_EQ(count_conversions(later.segment.plan, {BoxingKind::kAllGather, BoxingKind::kAllToAll}),
                count_conversions(first.segment.plan, {BoxingKind::kAllGather, BoxingKind::kAllToAll}));
    }
  }
}

// The planner verifies each plan that it makes.
TEST(CachedStrategy, AnyRandomStrategyServesAnyOtherShape) {
  for (int64_t seed = 0; seed < 100; ++seed) {
    Shapes shapes({3, 4}, {.random_plan = seed});
    shapes.plan(24);
    for (const int64_t rows : {2, 7, 36}) EXPECT_FALSE(shapes.plan(rows).searched);
  }
}

TEST(CachedStrategy, OtherOpsMuchMoreWorkOrABatchThatNowDividesGetASearch) {
  Shapes shapes({1, 4}, {.pipeline = 1});  // Without a pin, so small a step would get one device.
  shapes.plan(2);
  EXPECT_TRUE(shapes.plan(8).searched);
  EXPECT_FALSE(shapes.plan(9).searched);
  EXPECT_TRUE(shapes.plan(4096).searched);
  EXPECT_TRUE(shapes.plan(9, 5).searched);
}

TEST(CachedStrategy, AShapeThatItDoesNotFitGetsASearch) {
  const int64_t needed = Shapes({1, 2}, {.data = 2}).plan(4096).segment.peak_bytes();
  Shapes shapes({1, 2}, {.data = 2, .memory_limit = needed * 2});
  EXPECT_EQ(shapes.plan(4096).segment.plan.micro_batches, 1);
  const Planned& large = shapes.plan(4096 * 4);
  EXPECT_TRUE(large.searched);
  EXPECT_LE(large.segment.peak_bytes(), needed * 2);
}

TEST(CachedStrategy, ItOutlivesThePlansThatAreForgotten) {
  Shapes shapes({1, 2}, {});
  shapes.plan(64);
  shapes.plan(65);
  EXPECT_THAT(shapes.planner.forget({0}, {}), ElementsAre(0));
  EXPECT_THAT(shapes.planner.plans(), ElementsAre(Key(1)));
  shapes.planner.forget({1}, {});
  EXPECT_THAT(shapes.planner.plans(), IsEmpty());
  EXPECT_FALSE(shapes.plan(64).searched);
}

}  // namespace
}  // namespace meshwright
