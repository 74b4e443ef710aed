#include "comm/collectives/reduce.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace meshwright {
namespace {

template <class T>
T reduced(const std::vector<T>& values, DType dtype, Reduction reduction) {
  std::vector<const std::byte*> terms;
  for (const T& value : values) terms.push_back(reinterpret_cast<const std::byte*>(&value));
  T result{};
  reduce(terms, std::as_writable_bytes(std::span(&result, 1)), dtype, reduction);
  return result;
}

TEST(Reduce, NaNWinsAMaximumFromEitherSide) {
  EXPECT_TRUE(std::isnan(reduced<float>({NAN, 1}, DType::kFloat32, Reduction::kMax)));
  EXPECT_TRUE(std::isnan(reduced<float>({1, NAN}, DType::kFloat32, Reduction::kMax)));
}

TEST(Reduce, SixteenBitSumsRoundOnlyOnce) {
  // 256 + 1 + 1 and 2048 + 1 + 1: added one at a time in their own type, both ones would be lost.
  EXPECT_EQ(reduced<uint16_t>({0x4380, 0x3f80, 0x3f80}, DType::kBFloat16, Reduction::kSum), 0x4381);
  EXPECT_EQ(reduced<uint16_t>({0x6800, 0x3c00, 0x3c00}, DType::kFloat16, Reduction::kSum), 0x6801);
}

TEST(Reduce, TheNeutralTermLeavesEveryHalfAsItIs) {
  for (const Reduction reduction : {Reduction::kSum, Reduction::kMax, Reduction::kMin}) {
    uint16_t neutral = 1;
    fill_neutral(std::as_writable_bytes(std::span(&neutral, 1)), DType::kFloat16, reduction);
    for (int bits = 0; bits <= UINT16_MAX; ++bits) {
      const auto half = static_cast<uint16_t>(bits);
      if ((half & 0x7fff) > 0x7c00 || half == 0x8000) continue;  // NaNs and the negative zero need not keep their bits.
      ASSERT_EQ(reduced<uint16_t>({neutral, half}, DType::kFloat16, reduction), half);
    }
  }
}

}  // namespace
}  // namespace meshwright
