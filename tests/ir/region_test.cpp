#include "ir/region.h"

#include <numeric>

#include "tests/support.h"

namespace meshwright {
namespace {

std::vector<meshwright::Run> runs_of(int64_t size, const Layout& layout, const Mesh& mesh, int rank) {
  return piece_of({size}, layout, mesh, rank)[0];
}
using Runs = std::vector<meshwright::Run>;

TEST(Region, UnevenSplitsGiveEarlierRanksTheSpareRows) {
  const Layout rows = {Sbp::split(0, 1, 7)};
  EXPECT_EQ(runs_of(7, rows, {{3}}, 0), (Runs{{0, 3}}));
  EXPECT_EQ(runs_of(7, rows, {{3}}, 1), (Runs{{3, 2}}));
  EXPECT_EQ(runs_of(7, rows, {{3}}, 2), (Runs{{5, 2}}));
}

TEST(Region, OneRowOnTwoRanksLeavesTheSecondEmpty) {
  EXPECT_EQ(shape_of(piece_of({1, 5}, {Sbp::split(0, 1, 1)}, {{2}}, 1)), (Shape{0, 5}));
}

TEST(Region, AStridedSplitTakesTheSameHeadsFromQKAndV) {
  EXPECT_EQ(runs_of(3 * 4 * 2, {Sbp::split(0, 3, 4)}, {{2}}, 1), (Runs{{4, 4}, {12, 4}, {20, 4}}));
}

TEST(Region, MicroBatchesTakeEveryNthRow) {
  using Runs = std::vector<meshwright::Run>;
  EXPECT_EQ(micro_batch_of({7 * 2}, Sbp::split(0, 1, 7), 1, 3)[0], (Runs{{2, 2}, {8, 2}}));
  EXPECT_EQ(micro_batch_of({2}, Sbp::split(0, 1, 2), 2, 3)[0], Runs());
}

TEST(Region, AxesThatShareAFactorNestInMeshOrder) {
  const Layout twice = {Sbp::split(0, 1, 7), Sbp::split(0, 1, 7)};
  EXPECT_EQ(runs_of(7, twice, {{2, 2}}, 1), (Runs{{2, 2}}));
  EXPECT_EQ(runs_of(7, twice, {{2, 2}}, 3), (Runs{{6, 1}}));
}

TEST(Region, EvenSplitsOfNestedFactorsAreTheSamePlacement) {
  EXPECT_TRUE(same_placement(Sbp::split(0, 1, 4), Sbp::split(0, 1, 24), 2));
  EXPECT_FALSE(same_placement(Sbp::split(0, 1, 9), Sbp::split(0, 1, 144), 2));
}

TEST(Region, ASplitMustNameAFactor) {
  EXPECT_THAT([] { validate({Sbp::split(0, 2, 4)}, {12}, {{2}}); }, fails_with("S(0:2x4) names no factor"));
}

TEST(Slice, PacksAndUnpacksColumns) {
  std::vector<uint8_t> whole(6);
  std::iota(whole.begin(), whole.end(), 1);
  const Slice slice(whole_region({2, 3}), piece_of({2, 3}, {Sbp::split(1, 1, 3)}, {{2}}, 0), DType::kUInt8);
  std::vector<uint8_t> packed(slice.bytes());
  slice.pack(reinterpret_cast<std::byte*>(whole.data()), reinterpret_cast<std::byte*>(packed.data()));
  EXPECT_EQ(packed, (std::vector<uint8_t>{1, 2, 4, 5}));
  EXPECT_FALSE(slice.contiguous_offset());

  std::vector<uint8_t> restored(6);
  slice.unpack(reinterpret_cast<std::byte*>(packed.data()), reinterpret_cast<std::byte*>(restored.data()));
  EXPECT_EQ(restored, (std::vector<uint8_t>{1, 2, 0, 4, 5, 0}));
}

TEST(Slice, RowsAreContiguous) {
  const Slice slice(whole_region({4, 3}), piece_of({4, 3}, {Sbp::split(0, 1, 4)}, {{2}}, 1), DType::kFloat32);
  EXPECT_EQ(slice.contiguous_offset(), 24);
}

}  // namespace
}  // namespace meshwright
