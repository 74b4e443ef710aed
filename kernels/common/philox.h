#pragma once

// The counter-based generator. GPU kernels are compiled from this same text.
#include "ir/stretch.h"

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

namespace meshwright {

constexpr int kPhiloxRounds = 10;

MESHWRIGHT_ANYWHERE void philox_round(int64_t key, int round, unsigned& a, unsigned& b, unsigned& c, unsigned& d) {
  using Wide = unsigned long long;
  const Wide first = Wide{0xD2511F53} * a;
  const Wide second = Wide{0xCD9E8D57} * c;
  a = static_cast<unsigned>(second >> 32) ^ b ^ (static_cast<unsigned>(key) + round * 0x9E3779B9);
  b = static_cast<unsigned>(second);
  c = static_cast<unsigned>(first >> 32) ^ d ^ (static_cast<unsigned>(key >> 32) + round * 0xBB67AE85);
  d = static_cast<unsigned>(first);
}

// The draws of one counter of Philox-4x32-10: those of so many neighbouring elements.
template <class Real>
struct Draws {
  static constexpr int kCount = 16 / sizeof(Real);
  Real values[kCount];

  // Multiples of 2^-digits in [0, 1).
  MESHWRIGHT_ANYWHERE Draws(int64_t key, int64_t counter, int digits) {
    using Wide = unsigned long long;
    unsigned words[4] = {static_cast<unsigned>(counter), static_cast<unsigned>(counter >> 32), 0, 0};
    for (int round = 0; round < kPhiloxRounds; ++round)
      philox_round(key, round, words[0], words[1], words[2], words[3]);
    const int64_t steps = int64_t{1} << digits;
    const Real unit = 1 / static_cast<Real>(steps);
    for (int index = 0; index < kCount; ++index) {
      if constexpr (kCount == 4) {
        values[index] = static_cast<Real>(static_cast<int>(words[index] & (steps - 1))) * unit;
      } else {
        const Wide bits = Wide{words[2 * index]} << 32 | words[2 * index + 1];
        values[index] = static_cast<Real>(static_cast<int64_t>(bits & (steps - 1))) * unit;
      }
    }
  }

  // Box-Muller: each pair becomes a cosine and a sine.
  MESHWRIGHT_ANYWHERE void make_normal() {
#ifndef __CUDACC_RTC__
    using std::cos, std::log, std::sin, std::sqrt;
#endif
    for (int index = 0; index < kCount; index += 2) {
      const Real radius = sqrt(-2 * log(1 - values[index]));
      const Real angle = static_cast<Real>(6.283185307179586477) * values[index + 1];
      values[index] = radius * cos(angle);
      values[index + 1] = radius * sin(angle);
    }
  }
};

// Gives `take` the number and the draw of each of the `count` elements from `first` on.
template <class Real, class Take>
MESHWRIGHT_ANYWHERE void draw_elements(int64_t key, int digits, bool normal, int64_t first, int64_t count, Take take) {
  constexpr int kCount = Draws<Real>::kCount;
  for (int64_t counter = first / kCount; counter * kCount < first + count; ++counter) {
    Draws<Real> draws(key, counter, digits);
    if (normal) draws.make_normal();
    for (int index = 0; index < kCount; ++index) {
      const int64_t number = counter * kCount + index - first;
      if (number >= 0 && number < count) take(number, draws.values[index]);
    }
  }
}

}  // namespace meshwright
