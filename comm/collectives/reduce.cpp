#include "comm/collectives/reduce.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "ir/elements.h"

namespace meshwright {
namespace {

// Block by block, so that the running result stays in the cache however many terms there are.
template <class Format, class Combine>
void fold(std::span<const std::byte* const> terms, std::span<std::byte> result, Combine combine) {
  using Stored = typename Format::Stored;
  using Wide = decltype(Format::load({}));
  constexpr size_t kBlock = 512;
  const size_t count = result.size() / sizeof(Stored);
  std::array<Wide, kBlock> running;
  for (size_t at = 0; at < count; at += kBlock) {
    const size_t length = std::min(kBlock, count - at);
    std::transform(reinterpret_cast<const Stored*>(terms[0]) + at,
                   reinterpret_cast<const Stored*>(terms[0]) + at + length, running.begin(), Format::load);
    for (const std::byte* term : terms.subspan(1)) {
      const Stored* values = reinterpret_cast<const Stored*>(term) + at;
      for (size_t i = 0; i < length; ++i) running[i] = static_cast<Wide>(combine(running[i], Format::load(values[i])));
    }
    std::transform(running.begin(), running.begin() + length, reinterpret_cast<Stored*>(result.data()) + at,
                   Format::store);
  }
}

}  // namespace

void reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype, Reduction reduction) {
  with_format(dtype, [&]<class Format>(Format) {
    switch (reduction) {
      case Reduction::kSum:
        return fold<Format>(terms, result, [](auto a, auto b) { return a + b; });
      case Reduction::kMax:
        return fold<Format>(terms, result, [](auto a, auto b) { return std::isnan(b) || b > a ? b : a; });
      case Reduction::kMin:
        return fold<Format>(terms, result, [](auto a, auto b) { return std::isnan(b) || b < a ? b : a; });
    }
  });
}

void fill_neutral(std::span<std::byte> result, DType dtype, Reduction reduction) {
  if (reduction == Reduction::kSum) return std::fill(result.begin(), result.end(), std::byte{0});
  with_format(dtype, [&]<class Format>(Format) {
    using Stored = typename Format::Stored;
    using Limits = std::numeric_limits<decltype(Format::load({}))>;
    auto neutral = reduction == Reduction::kMax ? Limits::lowest() : Limits::max();
    if constexpr (Limits::has_infinity) neutral = std::copysign(Limits::infinity(), neutral);
    std::fill_n(reinterpret_cast<Stored*>(result.data()), result.size() / sizeof(Stored), Format::store(neutral));
  });
}

}  // namespace meshwright
