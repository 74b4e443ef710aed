#include "autoparallel/search.h"

#include "tests/support.h"

namespace meshwright {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Truly;

Strategy search(const Graph& graph, const Pins& pins = {}, const Hardware& hardware = {2}) {
  return find_strategy(graph, analyse(graph, hardware.ranks), Placements(graph.inputs.size()), pins,
                       CostModel(hardware));
}

// The first op of a training step is its first layer's matmul.
Sbp first_layer_weight(const Strategy& strategy) { return strategy.signatures[0].inputs[1]; }

TEST(Search, ManyRowsAndSmallWeightsAreSplitByBatch) {
  EXPECT_EQ(search(training_step(8192, 128)).signatures[0].inputs[0], Sbp::split(0, 1, 8192));
}

TEST(Search, FewRowsAndLargeWeightsAreSplitWithinTheWeights) {
  EXPECT_TRUE(first_layer_weight(search(training_step(16, 4096))).is_split());
}

TEST(Search, WorkIsNotDividedOverALinkThatCostsMoreThanItSaves) {
  const Strategy strategy = search(training_step(64, 64), {}, {.ranks = 2, .between_ranks = {1, 1e3}});
  EXPECT_FALSE(strategy.signatures[0].splits());
}

TEST(Search, TheDataPinOverridesTheCosts) {
  const Strategy strategy = search(training_step(16, 4096), {.data = 2});
  EXPECT_EQ(strategy.signatures[0].inputs[0], Sbp::split(0, 1, 16));
  EXPECT_THAT(strategy.notices, IsEmpty());
}

TEST(Search, TheTensorPinOverridesTheCostsAndKeepsTheWeightsSplit) {
  const Strategy strategy = search(training_step(8192, 128), {.tensor = 2});
  EXPECT_TRUE(first_layer_weight(strategy).is_split());
  EXPECT_THAT((std::vector{strategy.inputs[1], strategy.inputs[2]}), Each(Truly([](Sbp s) { return s.is_split(); })));
}

TEST(Search, TheDataPinIsRelaxedForOneRowWithANotice) {
  EXPECT_THAT(search(training_step(1, 64), {.data = 2}).notices, ElementsAre(HasSubstr("parallel.data is relaxed")));
}

TEST(Search, RandomPlansFollowTheirSeed) {
  const Graph graph = training_step(6, 8, 4);
  auto outputs = [&](int64_t seed) {
    std::vector<Layout> all;
    for (const Signature& signature : search(graph, {.random_plan = seed}).signatures) all.push_back(signature.outputs);
    return all;
  };
  EXPECT_EQ(outputs(1), outputs(1));
  EXPECT_NE(outputs(1), outputs(2));
}

}  // namespace
}  // namespace meshwright
