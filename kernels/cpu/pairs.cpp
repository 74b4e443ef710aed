#include "kernels/cpu/pairs.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "kernels/cpu/bfloat16.h"
#include "kernels/cpu/vectors.h"

#ifdef __x86_64__
#define MESHWRIGHT_WITH_PAIRS [[gnu::target("avx512f,avx512bw,avx512vl,avx512bf16")]]
#else
#define MESHWRIGHT_WITH_PAIRS
#endif

namespace meshwright::pairs {
namespace {

using bfloat16::Halves;
using bfloat16::Words;

constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;

template <class Vector>
MESHWRIGHT_WITH_PAIRS [[gnu::always_inline]] inline Vector read(const void* from) {
  return static_cast<const Loose<Vector>*>(from)->lanes;
}

template <class Vector>
MESHWRIGHT_WITH_PAIRS [[gnu::always_inline]] inline void write(void* to, Vector lanes) {
  static_cast<Loose<Vector>*>(to)->lanes = lanes;
}

MESHWRIGHT_WITH_PAIRS [[gnu::always_inline]] inline Halves halves_at(const uint16_t* from) {
  return read<Halves>(from);
}

MESHWRIGHT_WITH_PAIRS [[gnu::always_inline]] inline Halves halves_at([[maybe_unused]] const float* from) {
  Halves halves{};
#ifdef __x86_64__
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(read<Sixteen>(from)));
#endif
  return halves;
}

template <int kRows, int kVectors>
MESHWRIGHT_WITH_PAIRS void multiply_tile(const Product& product, int64_t top, int64_t left) {
  std::array<std::array<Sixteen, kVectors>, kRows> sums{};
  const int64_t apart = product.bytes_between_rows;
  const std::byte* a = static_cast<const std::byte*>(product.a) + top * apart;
  const Pair* b = product.b.data + left;
  for (int64_t step = product.steps; step > 0; --step, a += product.bytes_between_steps, b += product.b.stride) {
    std::array<Words, kVectors> columns{};
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) columns[vector] = read<Words>(b + vector * kColumns);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      [[maybe_unused]] const Words factor = read<Pair>(a + row * apart) + Words{};
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        Sixteen sum = sums[row][vector];
#ifdef __x86_64__
        asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(columns[vector]), "v"(factor));
#endif
        sums[row][vector] = sum;
      }
    }
  }
  const auto [c, stride] = product.c;
  const bool accumulates = product.accumulates;
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      float* to = c + (top + row) * stride + left + vector * kColumns;
      write(to, accumulates ? sums[row][vector] + read<Sixteen>(to) : sums[row][vector]);
    }
  }
}

template <class Element>
MESHWRIGHT_WITH_PAIRS void interleave_rows(Matrix<const Element> from, int64_t rows, int64_t columns, Pair* to) {
  for (int64_t row = 0; row < rows; row += 2) {
    const Element* upper = from.data + row * from.stride;
    for (int64_t left = 0; left < columns; left += kColumns, to += kColumns) {
      const Halves lower = row + 1 < rows ? halves_at(upper + from.stride + left) : Halves{};
      write(to, __builtin_shufflevector(halves_at(upper + left), lower, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22,
                                        7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31));
    }
  }
}

MESHWRIGHT_WITH_PAIRS void narrow_rows(Matrix<const float> from, int64_t rows, int64_t columns, Pair* to) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t left = 0; left < columns; left += kColumns, to += kColumns / 2)
      write(to, halves_at(from.data + row * from.stride + left));
  }
}

}  // namespace

bool are_native() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl");
#else
  return false;
#endif
}

void multiply(const Product& product) {
  static constexpr auto kTiles = []<int... kShape>(std::integer_sequence<int, kShape...>) {
    return std::array{multiply_tile<kShape / kTileVectors + 1, kShape % kTileVectors + 1>...};
  }
  (std::make_integer_sequence<int, kTileRows * kTileVectors>());
  for (int64_t left = 0; left < product.columns; left += kTileVectors * kColumns) {
    const int64_t vectors = std::min<int64_t>((product.columns - left) / kColumns, kTileVectors);
    for (int64_t top = 0; top < product.rows; top += kTileRows)
      kTiles[(std::min<int64_t>(product.rows - top, kTileRows) - 1) * kTileVectors + vectors - 1](product, top, left);
  }
}

void turn(Matrix<const uint16_t> from, int64_t rows, int64_t columns, Matrix<Pair> to) {
  for (int64_t top = 0; top < rows; top += kColumns) {
    const int64_t height = std::min(rows - top, kColumns);
    for (int64_t pair = 0; pair < columns / 2; ++pair) {
      Pair* line = to.data + pair * to.stride + top;
      const uint16_t* first = from.data + top * from.stride + 2 * pair;
      for (int64_t row = 0; row < height; ++row) std::memcpy(line + row, first + row * from.stride, sizeof(Pair));
      std::fill(line + height, line + kColumns, 0);
    }
  }
}

void interleave(Matrix<const uint16_t> from, int64_t rows, int64_t columns, Pair* to) {
  interleave_rows(from, rows, columns, to);
}

void interleave(Matrix<const float> from, int64_t rows, int64_t columns, Pair* to) {
  interleave_rows(from, rows, columns, to);
}

void narrow(Matrix<const float> from, int64_t rows, int64_t columns, Pair* to) { narrow_rows(from, rows, columns, to); }

}  // namespace meshwright::pairs
