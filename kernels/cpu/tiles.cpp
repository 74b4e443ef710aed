#include "kernels/cpu/tiles.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/cpu/vectors.h"

namespace meshwright {
namespace {

// A core that runs two threads decodes too slowly for any spare instruction, so the tiles' loops are unrolled. The
// compiler would then move sums between registers, or spill them, unless it is given the instruction.
#if defined(__x86_64__)
[[gnu::target("avx2,fma")]] inline void add_product(Eight& sum, const Eight& b, float a) {
  Eight own = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(own) : "x"(b), "x"(a - Eight{}));
  sum = own;
}

[[gnu::target("avx512f,fma")]] inline void add_product(Sixteen& sum, const Sixteen& b, float a) {
  Sixteen own = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(own) : "v"(b), "v"(a - Sixteen{}));
  sum = own;
}
#endif

// With a `kStride`, a's steps lie so far apart, and only the first's offset is read.
template <class Unit, int kRows, int kVectors, int kStride>
[[gnu::always_inline]] inline void multiply_tile(const Tile& tile) {
  using Vector = typename Unit::Vector;
  constexpr int64_t kLanes = sizeof(Vector) / sizeof(float);
  std::array<std::array<Vector, kVectors>, kRows> sums{};
  std::array<const float*, kRows> a{};
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) a[row] = tile.a[row];
  const auto* b = reinterpret_cast<const Loose<Vector>*>(tile.panel);
  const int64_t* offset = tile.a_offsets;
  int64_t next = kStride == 0 ? 0 : *offset;
  auto step = [&]() __attribute__((always_inline)) {
    const int64_t at = kStride == 0 ? *offset++ : std::exchange(next, next + kStride);
    std::array<Vector, kVectors> columns{};
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) columns[vector] = b[vector].lanes;
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const float factor = a[row][at];
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        if constexpr (Unit::kIsNative) {
          add_product(sums[row][vector], columns[vector], factor);
        } else {
          sums[row][vector] += columns[vector] * factor;
        }
      }
    }
    b += Unit::kWidth / kLanes;
  };
  constexpr int kStepsPerFetch = steps_per_fetch(Unit::kWidth);
  const float* const* fetch = tile.fetches;
  auto fetch_and_step = [&]() __attribute__((always_inline)) {
    __builtin_prefetch(*fetch++, 0, 2);
    if constexpr (Unit::kIsNative) {
#pragma GCC unroll 4
      for (int count = 0; count < kStepsPerFetch; ++count) step();
    } else {
#pragma GCC unroll 1
      for (int count = 0; count < kStepsPerFetch; ++count) step();
    }
  };
  const float* const* const end = fetch + tile.steps / kStepsPerFetch;
  // Asked for all at once, the result's lines would take every buffer through which the panel has to come. Of a row
  // that is not aligned, the tile to the left has touched the first.
  constexpr uint64_t kLinesInRow = (kVectors * kLanes + kLine - 1) / kLine;
#pragma GCC unroll 1
  for (uint64_t line = 0; line < kRows * kLinesInRow; ++line) {
    __builtin_prefetch(tile.c[line / kLinesInRow] + line % kLinesInRow * kLine + kLine - 1, 0, 2);
    if (fetch < end) fetch_and_step();
  }
  while (fetch < end) fetch_and_step();
  // Counted in any other way, these last steps make GCC move the sums about in the loops above.
  while (b < reinterpret_cast<const Loose<Vector>*>(tile.panel + tile.steps * Unit::kWidth)) step();

  const auto* bias = reinterpret_cast<const Loose<Vector>*>(tile.bias);
  const bool accumulates = tile.accumulates;
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    auto* c = reinterpret_cast<Loose<Vector>*>(tile.c[row]);
    const Loose<Vector>* addend = accumulates ? c : bias;
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector)
      c[vector].lanes = addend == nullptr ? sums[row][vector] : sums[row][vector] + addend[vector].lanes;
  }
}

// Turns four steps of four columns.
[[gnu::always_inline]] inline void transpose(const float* from, const int64_t* columns, float* to, int64_t width) {
  auto load = [&](int column) -> Four { return reinterpret_cast<const Loose<Four>*>(from + columns[column])->lanes; };
  auto row = [&](int64_t step) { return reinterpret_cast<Loose<Four>*>(to + step * width); };
  const Four early = __builtin_shufflevector(load(0), load(1), 0, 4, 1, 5);
  const Four late = __builtin_shufflevector(load(0), load(1), 2, 6, 3, 7);
  const Four other_early = __builtin_shufflevector(load(2), load(3), 0, 4, 1, 5);
  const Four other_late = __builtin_shufflevector(load(2), load(3), 2, 6, 3, 7);
  row(0)->lanes = __builtin_shufflevector(early, other_early, 0, 1, 4, 5);
  row(1)->lanes = __builtin_shufflevector(early, other_early, 2, 3, 6, 7);
  row(2)->lanes = __builtin_shufflevector(late, other_late, 0, 1, 4, 5);
  row(3)->lanes = __builtin_shufflevector(late, other_late, 2, 3, 6, 7);
}

// The same for a cache line of each of sixteen.
[[gnu::always_inline]] inline void transpose_lines(const float* from, const int64_t* columns, float* to,
                                                   int64_t width) {
  std::array<Sixteen, kLine> lines;
#pragma GCC unroll 16
  for (int at = 0; at < kLine; ++at) lines[at] = reinterpret_cast<const Loose<Sixteen>*>(from + columns[at])->lanes;
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    std::array<Sixteen, kLine> mixed;
#pragma GCC unroll 8
    for (size_t at = 0; at < kLine / 2; ++at) {
      const Sixteen one = lines[at];
      const Sixteen other = lines[at + kLine / 2];
      mixed[2 * at] = __builtin_shufflevector(one, other, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      mixed[2 * at + 1] =
          __builtin_shufflevector(one, other, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
#pragma GCC unroll 16
    for (int at = 0; at < kLine; ++at) lines[at] = mixed[at];
  }
#pragma GCC unroll 16
  for (int at = 0; at < kLine; ++at) reinterpret_cast<Loose<Sixteen>*>(to + at * width)->lanes = lines[at];
}

template <int64_t kWidth>
[[gnu::always_inline]] inline void gather_panel(const float* b, std::span<const int64_t> columns,
                                                std::span<const int64_t> steps, float* panel) {
  const int64_t count = std::ssize(columns);
  if (count < kWidth) std::fill_n(panel, kWidth * steps.size(), 0.0F);
  int64_t turned_steps = 0;
  const int64_t turned_columns = kWidth == kWidestTile ? count / kLine * kLine : 0;
  if constexpr (kWidth == kWidestTile) {
    while (turned_steps + kLine <= std::ssize(steps) && lie_side_by_side(&steps[turned_steps], kLine))
      turned_steps += kLine;
    for (int64_t first = 0; first < turned_columns; first += kLine) {
      for (int64_t step = 0; step < turned_steps; step += kLine)
        transpose_lines(b + steps[step], &columns[first], panel + step * kWidth + first, kWidth);
    }
  }
  // So many columns at a time that their lines stay in the first-level cache, even if all fall into one set.
  for (int64_t first = 0; first < count; first += 8) {
    const int64_t end = std::min(first + 8, count);
    for (int64_t step = first < turned_columns ? turned_steps : 0; step < std::ssize(steps);) {
      const float* from = b + steps[step];
      float* to = panel + step * kWidth;
      if (end == first + 8 && step + 4 <= std::ssize(steps) && lie_side_by_side(&steps[step], 4)) {
        transpose(from, &columns[first], to + first, kWidth);
        transpose(from, &columns[first + 4], to + first + 4, kWidth);
        step += 4;
      } else {
#pragma GCC unroll 8
        for (int64_t column = first; column < end; ++column) to[column] = from[columns[column]];
        ++step;
      }
    }
  }
}

template <int64_t kWidth>
[[gnu::always_inline]] inline void pack_panels(const float* b, std::span<const int64_t> columns,
                                               std::span<const int64_t> steps, float* panels) {
  auto is_whole = [&](size_t first) {
    return first + kWidth <= columns.size() && lie_side_by_side(&columns[first], kWidth);
  };
  for (size_t first = 0, end = 0; first < columns.size(); first = end) {
    if (!is_whole(first)) {
      end = std::min<size_t>(first + kWidth, columns.size());
      gather_panel<kWidth>(b, columns.subspan(first, end - first), steps, panels + first * steps.size());
      continue;
    }
    while (is_whole(end)) end += kWidth;
    // A few rows of b at a time, each from left to right.
    for (size_t top = 0; top < steps.size(); top += 8) {
      for (size_t column = first; column < end; column += kWidth) {
        for (size_t step = top; step < std::min(top + 8, steps.size()); ++step) {
          std::memcpy(panels + column * steps.size() + step * kWidth, b + steps[step] + columns[column],
                      kWidth * sizeof(float));
        }
      }
    }
  }
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define MESHWRIGHT_VECTOR_UNIT(Name, Type, width, is_native, attributes)                                          \
  struct Name {                                                                                                   \
    using Vector = Type;                                                                                          \
    static constexpr int64_t kWidth = width;                                                                      \
    static constexpr bool kIsNative = is_native;                                                                  \
    template <int kRows, int kVectors, int kStride = 0>                                                           \
    attributes static void multiply(const Tile& tile) {                                                           \
      multiply_tile<Name, kRows, kVectors, kStride>(tile);                                                        \
    }                                                                                                             \
    attributes static void pack(const float* b, std::span<const int64_t> columns, std::span<const int64_t> steps, \
                                float* panels) {                                                                  \
      pack_panels<kWidth>(b, columns, steps, panels);                                                             \
    }                                                                                                             \
  }
// NOLINTEND(bugprone-macro-parentheses)

MESHWRIGHT_VECTOR_UNIT(AnyUnit, Four, 8, false, [[gnu::hot]]);
#if defined(__x86_64__)
MESHWRIGHT_VECTOR_UNIT(MiddleUnit, Eight, 16, true, [[gnu::target("avx2,fma")]]);
MESHWRIGHT_VECTOR_UNIT(WideUnit, Sixteen, kWidestTile, true, [[gnu::target("avx512f,fma")]]);
#endif
// The same tiles on narrower instructions, so that any processor can test them.
MESHWRIGHT_VECTOR_UNIT(AnyMiddleUnit, Eight, 16, false, [[gnu::cold]]);
MESHWRIGHT_VECTOR_UNIT(AnyWideUnit, Sixteen, kWidestTile, false, [[gnu::cold]]);

template <class Unit>
TileKernels kernels_of(int64_t most_steps, int64_t panel_kib) {
  constexpr int kLanes = sizeof(typename Unit::Vector) / sizeof(float);
  constexpr int kVectors = Unit::kWidth / kLanes;
  TileKernels kernels{kLanes,
                      Unit::kWidth,
                      most_steps,
                      (panel_kib << 10) / int64_t{sizeof(float)},
                      {},
                      Unit::template multiply<kTileRows, kVectors, 1>,
                      Unit::template multiply<kTileRows, kVectors, kTileRows>,
                      Unit::pack};
  [&]<int... kShape>(std::integer_sequence<int, kShape...>) {
    ((kernels.multiply[kShape / kVectors][kShape % kVectors] =
          Unit::template multiply<kShape / kVectors + 1, kShape % kVectors + 1>),
     ...);
  }
  (std::make_integer_sequence<int, kTileRows * kVectors>());
  return kernels;
}

}  // namespace

Lanes widest_lanes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") != 0) return Lanes::kSixteen;
  if (__builtin_cpu_supports("avx2") != 0 && __builtin_cpu_supports("fma") != 0) return Lanes::kEight;
#endif
  return Lanes::kFour;
}

const TileKernels& tile_kernels(Lanes lanes) {
  static const std::array<TileKernels, 3> all = [] {
    std::array made = {kernels_of<AnyUnit>(256, 128), kernels_of<AnyMiddleUnit>(512, 256),
                       kernels_of<AnyWideUnit>(384, 576)};
#if defined(__x86_64__)
    if (widest_lanes() >= Lanes::kEight) made[1] = kernels_of<MiddleUnit>(512, 256);
    if (widest_lanes() >= Lanes::kSixteen) made[2] = kernels_of<WideUnit>(384, 576);
#endif
    return made;
  }();
  return all[static_cast<int>(lanes) / 8];
}

}  // namespace meshwright
