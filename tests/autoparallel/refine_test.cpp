#include "autoparallel/analysis/signature.h"
#include "tests/support.h"

namespace meshwright {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Not;

TEST(Refinement, AFusedWeightLearnsOfItsHeadsFromALaterView) {
  Sketch sketch;
  const ValueId weight = sketch.weight({16, 3 * 5 * 4});
  const ValueId fused = sketch.matmul(sketch.input({8, 16}), weight);
  const ValueId query = sketch.builder.slice(sketch.builder.reshape(fused, {8, 3, 20}), 1, 0, 1, 1);
  sketch.builder.reshape(query, {8, 5, 4});
  EXPECT_THAT(splits_of(sketch.graph, analyse(sketch.graph), weight, 2),
              ElementsAre(Sbp::split(0, 1, 16), Sbp::split(1, 1, 3), Sbp::split(1, 3, 5), Sbp::split(1, 15, 4)));
}

TEST(Refinement, FlattenedRowsKeepTheirBatchAndTime) {
  Sketch sketch;
  const ValueId rows = sketch.builder.reshape(sketch.input({9, 16, 6}), {144, 6});
  const ValueId result = sketch.relu(sketch.matmul(rows, sketch.weight({6, 7})));
  EXPECT_THAT(splits_of(sketch.graph, analyse(sketch.graph), result, 2),
              ElementsAre(Sbp::split(0, 1, 9), Sbp::split(0, 9, 16), Sbp::split(1, 1, 7)));
}

TEST(Refinement, TwoViewsThatDisagreeAreBothServed) {
  Sketch sketch;
  const ValueId flat = sketch.input({6});
  sketch.builder.reshape(flat, {2, 3});
  sketch.builder.reshape(flat, {3, 2});
  EXPECT_THAT(splits_of(sketch.graph, analyse(sketch.graph), flat, 2),
              ElementsAre(Sbp::split(0, 1, 2), Sbp::split(0, 1, 3), Sbp::split(0, 2, 3), Sbp::split(0, 3, 2)));
}

TEST(Refinement, AFactorTooShortForTheRanksIsAlsoOfferedWithItsNeighbour) {
  EXPECT_THAT(sub_factors({1, 2, 16}, 4), Contains(SubFactor{1, 16}));
  EXPECT_THAT(sub_factors({1, 2, 16}, 2), Not(Contains(SubFactor{1, 16})));
}

TEST(Signatures, AMatmulHasOneForEachLoop) {
  Sketch sketch;
  sketch.matmul(sketch.input({2, 3}), sketch.input({3, 5}));
  const RefinedRules refined = analyse(sketch.graph);
  std::vector<std::string> spelled;
  for (const Signature& s : signatures_of(sketch.graph, refined, 0, 2))
    spelled.push_back(concat(s.inputs, " -> ", s.outputs));
  EXPECT_THAT(spelled, ElementsAre("B,B -> B", "S(0:2),B -> S(0:2)", "S(1:3),S(0:3) -> P(sum)", "B,S(1:5) -> S(1:5)"));
}

}  // namespace
}  // namespace meshwright
