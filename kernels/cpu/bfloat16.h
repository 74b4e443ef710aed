#pragma once

#include <cstring>

#include "ir/elements.h"

// BFloat16's conversions for runs of numbers, in vectors as wide as the calling function may use.
namespace meshwright::bfloat16 {

using Words [[gnu::vector_size(64)]] = uint32_t;
using Halves [[gnu::vector_size(32)]] = uint16_t;
constexpr int64_t kAtOnce = sizeof(Words) / sizeof(uint32_t);

// To the nearest that 16 bits can hold.
[[gnu::always_inline]] inline float rounded(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::bit_cast<float>(std::isnan(value) ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// It fetches what lies so many elements ahead.
[[gnu::always_inline]] inline void widen(const uint16_t* from, float* to, int64_t count, int64_t ahead = 0) {
  int64_t done = 0;
  for (; done + kAtOnce <= count; done += kAtOnce) {
    __builtin_prefetch(from + done + ahead);
    Halves halves;
    std::memcpy(&halves, from + done, sizeof halves);
    const Words words = __builtin_convertvector(halves, Words) << 16;
    std::memcpy(to + done, &words, sizeof words);
  }
  for (; done < count; ++done) to[done] = BFloat16::load(from[done]);
}

[[gnu::always_inline]] inline void narrow(const float* from, uint16_t* to, int64_t count, int64_t ahead = 0) {
  int64_t done = 0;
  for (; done + kAtOnce <= count; done += kAtOnce) {
    __builtin_prefetch(to + done + ahead);
    Words words;
    std::memcpy(&words, from + done, sizeof words);
    words = (words & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (words + 0x7fff + (words >> 16 & 1)) >> 16;
    const Halves halves = __builtin_convertvector(words, Halves);
    std::memcpy(to + done, &halves, sizeof halves);
  }
  for (; done < count; ++done) to[done] = BFloat16::store(from[done]);
}

}  // namespace meshwright::bfloat16
