#include "kernels/cpu/uniform.h"

#include <algorithm>
#include <array>

#include "kernels/common/philox.h"
#include "kernels/cpu/vector_math.h"

namespace meshwright {
namespace {

constexpr int64_t kWords = Draws<float>::kCount;
constexpr int64_t kCountersAtOnce = 256;
constexpr int64_t kCountersInAVector = 16;

MESHWRIGHT_FOR_EACH_WIDTH void draw_counters(int64_t key, int digits, int64_t first, int64_t count, float* draws) {
  const unsigned mask = (1U << digits) - 1;
  const float unit = 1 / static_cast<float>(1U << digits);
  const auto low = static_cast<unsigned>(first);
  const auto high = static_cast<unsigned>(first >> 32);
#pragma omp simd
  for (int index = 0; index < static_cast<int>(count); ++index) {
    unsigned a = low + index;
    unsigned b = high + (a < low ? 1 : 0);
    unsigned c = 0;
    unsigned d = 0;
#pragma GCC unroll 10
    for (int round = 0; round < kPhiloxRounds; ++round) philox_round(key, round, a, b, c, d);
    float* four = draws + kWords * index;
    four[0] = static_cast<float>(static_cast<int>(a & mask)) * unit;
    four[1] = static_cast<float>(static_cast<int>(b & mask)) * unit;
    four[2] = static_cast<float>(static_cast<int>(c & mask)) * unit;
    four[3] = static_cast<float>(static_cast<int>(d & mask)) * unit;
  }
}

}  // namespace

void draw_uniform(int64_t key, int digits, const Slice& elements, int64_t first, std::span<float> draws) {
  std::array<float, kWords * kCountersAtOnce> made;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (int64_t done = 0; done < std::ssize(draws);) {
    const Stretch<int64_t> stretch = locate(elements.table().data(), first + done);
    const int64_t skipped = stretch.offset % kWords;
    const int64_t count = std::min({stretch.length, std::ssize(draws) - done, std::ssize(made) - skipped});
    const int64_t vectors = (skipped + count - 1) / (kWords * kCountersInAVector) + 1;
    draw_counters(key, digits, stretch.offset / kWords, vectors * kCountersInAVector, made.data());
    std::copy_n(&made[skipped], count, &draws[done]);
    done += count;
  }
}

}  // namespace meshwright
