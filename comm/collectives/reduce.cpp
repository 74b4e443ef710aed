#include "comm/collectives/reduce.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "ir/error.h"

namespace meshwright {
namespace {

template <class T>
struct Plain {
  using Stored = T;
  static T load(T stored) { return stored; }
  static T store(T value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  static float load(uint16_t stored) { return std::bit_cast<float>(uint32_t{stored} << 16); }
  static uint16_t store(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;  // To nearest, ties to even.
  }
};

// In arithmetic, as _Float16 is not on every compiler and processor.
struct Float16 {
  using Stored = uint16_t;
  static float load(uint16_t stored) {
    const int exponent = (stored >> 10) & 31;
    const int fraction = stored & 1023;
    float size = std::ldexp(static_cast<float>(exponent == 0 ? 2 * fraction : 1024 + fraction), exponent - 25);
    if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
    return (stored & 0x8000) != 0 ? -size : size;
  }
  static uint16_t store(float value) {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isnan(value)) return 0x7e00;
    if (std::abs(value) >= 65520) return sign | 0x7c00;
    const int exponent = value == 0 ? -14 : std::max(std::ilogb(value), -14);
    const auto units = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), 10 - exponent)));
    return sign | (((exponent + 14) << 10) + units);
  }
};

template <class Visit>
void with_format(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kBool:
      return visit(Plain<bool>());
    case DType::kUInt8:
      return visit(Plain<uint8_t>());
    case DType::kInt8:
      return visit(Plain<int8_t>());
    case DType::kInt16:
      return visit(Plain<int16_t>());
    case DType::kInt32:
      return visit(Plain<int32_t>());
    case DType::kInt64:
      return visit(Plain<int64_t>());
    case DType::kFloat16:
      return visit(Float16());
    case DType::kBFloat16:
      return visit(BFloat16());
    case DType::kFloat32:
    case DType::kComplex64:
      return visit(Plain<float>());
    case DType::kFloat64:
    case DType::kComplex128:
      return visit(Plain<double>());
  }
  fail("cannot reduce an unknown element type");
}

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
