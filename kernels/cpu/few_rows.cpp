#include "kernels/cpu/few_rows.h"

#include <omp.h>

#include <algorithm>
#include <utility>

#include "kernels/cpu/vectors.h"

namespace meshwright {
namespace {

constexpr int64_t kSums = 16;  // Of every sixteenth term.
constexpr int64_t kColumnsAhead = 8;
// Less work than so many weights for a few rows is over before another thread has woken.
constexpr int64_t kWeightsPerThread = 1 << 19;
constexpr int64_t kRowsForFree = 4;  // They take no longer than memory does.

// Halves are added until one number is left.
template <class Vector>
[[gnu::always_inline]] inline float total(const Vector& sums) {
  if constexpr (std::is_same_v<Vector, Sixteen>) {
    return total(__builtin_shufflevector(sums, sums, 0, 1, 2, 3, 4, 5, 6, 7) +
                 __builtin_shufflevector(sums, sums, 8, 9, 10, 11, 12, 13, 14, 15));
  } else if constexpr (std::is_same_v<Vector, Eight>) {
    return total(__builtin_shufflevector(sums, sums, 0, 1, 2, 3) + __builtin_shufflevector(sums, sums, 4, 5, 6, 7));
  } else {
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
  }
}

template <class Vector, int kRows, int kColumns>
[[gnu::always_inline]] inline void multiply_block(const FewRows& work, int64_t row, int64_t column) {
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
  constexpr int kParts = kSums / kLanes;
  const float* x = work.x + row * work.x_stride;
  const float* weight = work.weight + column * work.weight_stride;
  const int64_t whole = work.depth / kSums * kSums;
  // Each block of rows fetches its share of the next weights, so that memory is busy throughout.
  const int64_t first_fetched = kColumns * row / work.rows;
  const int64_t fetches = kColumns * (row + kRows) / work.rows - first_fetched;
  const float* next = weight + (kColumnsAhead + first_fetched) * work.weight_stride;
  std::array<Vector, size_t{kRows} * kColumns * kParts> sums{};
  for (int64_t step = 0; step < whole; step += kSums) {
#pragma GCC unroll 4
    for (int across = 0; across < kColumns; ++across) {
      if (across < fetches) __builtin_prefetch(std::exchange(next, next + kSums));
#pragma GCC unroll 16
      for (int each = 0; each < kRows * kParts; ++each) {
        const int64_t at = step + int64_t{each % kParts} * kLanes;
        sums[across * kRows * kParts + each] +=
            reinterpret_cast<const Loose<Vector>*>(x + each / kParts * work.x_stride + at)->lanes *
            reinterpret_cast<const Loose<Vector>*>(weight + across * work.weight_stride + at)->lanes;
      }
    }
  }
#pragma GCC unroll 16
  for (int each = 0; each < kRows * kColumns; ++each) {
    const int across = each / kRows;
    const int down = each % kRows;
    for (int half = kParts / 2; half > 0; half /= 2) {
      for (int part = each * kParts; part < each * kParts + half; ++part) sums[part] += sums[part + half];
    }
    float sum = total(sums[each * kParts]);
    for (int64_t at = whole; at < work.depth; ++at)
      sum += x[down * work.x_stride + at] * weight[across * work.weight_stride + at];
    work.result[(row + down) * work.columns + column + across] =
        work.bias == nullptr ? sum : sum + work.bias[column + across];
  }
}

// One row is fastest with one stream of weights.
template <class Vector, int kBlock>
[[gnu::always_inline]] inline void multiply_columns(const FewRows& work, int64_t column, int64_t end) {
  for (; work.rows > 1 && column + kBlock <= end; column += kBlock) {
    int64_t row = 0;
    for (; row + kBlock <= work.rows; row += kBlock) multiply_block<Vector, kBlock, kBlock>(work, row, column);
    for (; row < work.rows; ++row) multiply_block<Vector, 1, kBlock>(work, row, column);
  }
  for (; column < end; ++column) {
    for (int64_t row = 0; row < work.rows; ++row) multiply_block<Vector, 1, 1>(work, row, column);
  }
}

void in_fours(const FewRows& work, int64_t column, int64_t end) { multiply_columns<Four, 1>(work, column, end); }

#if defined(__x86_64__)
[[gnu::target("avx2,fma")]] void in_eights(const FewRows& work, int64_t column, int64_t end) {
  multiply_columns<Eight, 2>(work, column, end);
}

[[gnu::target("avx512f,fma")]] void in_sixteens(const FewRows& work, int64_t column, int64_t end) {
  multiply_columns<Sixteen, 4>(work, column, end);
}
#endif

}  // namespace

void multiply(const FewRows& work, [[maybe_unused]] Lanes lanes) {
  auto* on_columns = in_fours;
#if defined(__x86_64__)
  if (lanes != Lanes::kFour) on_columns = lanes == Lanes::kSixteen ? in_sixteens : in_eights;
#endif
  const int64_t weights = work.columns * work.depth * (1 + (work.rows - 1) / kRowsForFree);
  const int64_t shares = std::min<int64_t>(weights / kWeightsPerThread, omp_get_max_threads());
  if (shares <= 1) return on_columns(work, 0, work.columns);
#pragma omp parallel for
  for (int64_t share = 0; share < shares; ++share)
    on_columns(work, work.columns * share / shares, work.columns * (share + 1) / shares);
}

}  // namespace meshwright
