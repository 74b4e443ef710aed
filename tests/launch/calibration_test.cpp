#include "launch/provision/calibration.h"

#include <gtest/gtest.h>

#include <cstdlib>

namespace meshwright {
namespace {

class CalibrationTest : public testing::Test {
 protected:
  void SetUp() override {
    if (const char* old = std::getenv("XDG_CACHE_HOME")) old_cache_ = old;
    ASSERT_NE(mkdtemp(cache_.data()), nullptr);
    setenv("XDG_CACHE_HOME", cache_.c_str(), 1);
  }
  void TearDown() override {
    setenv("XDG_CACHE_HOME", old_cache_.c_str(), 1);
    std::filesystem::remove_all(cache_);
  }

  static Calibration two_nodes() { return {"two nodes", {2, 1, int64_t{1} << 30}, true}; }

  // The matmul rate that is known after a round with these figures, or 0 if another round is wanted.
  static double round(Calibration& calibration, const std::vector<double>& by_rank) {
    for (int rank = 0; rank < 2; ++rank) {
      Hardware measured{2, 1};
      measured.per_second.matmul_flops = by_rank[rank];
      EXPECT_EQ(calibration.add(rank, measured, 1), rank == 1);
    }
    const std::optional<Hardware> known = calibration.known();
    return known ? known->per_second.matmul_flops : 0;
  }

 private:
  std::string cache_ = testing::TempDir() + "calibration-XXXXXX";
  std::string old_cache_;
};

TEST_F(CalibrationTest, NodesThatAgreeAreTimedOnce) {
  Calibration calibration = two_nodes();
  EXPECT_EQ(round(calibration, {100, 95}), 95);
}

TEST_F(CalibrationTest, OneBadMomentIsNotKept) {
  Calibration calibration = two_nodes();
  EXPECT_EQ(round(calibration, {100, 50}), 0);
  EXPECT_FALSE(two_nodes().known());
  EXPECT_FALSE(calibration.checks_links_only());
  EXPECT_EQ(round(calibration, {60, 98}), 98);
  EXPECT_TRUE(two_nodes().known());
}

TEST_F(CalibrationTest, ANodeThatStaysSlowSetsThePace) {
  Calibration calibration = two_nodes();
  EXPECT_EQ(round(calibration, {100, 50}), 0);
  EXPECT_EQ(round(calibration, {100, 48}), 50);
}

}  // namespace
}  // namespace meshwright
