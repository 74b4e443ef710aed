#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "ir/tensor_type.h"

// How each element type is stored. Conversions round to nearest, ties to even, and have no branches that would keep a
// loop from being vectorised.
namespace meshwright {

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
    return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
};

// In arithmetic, as _Float16 is not on every compiler and processor.
struct Float16 {
  using Stored = uint16_t;
  static float load(uint16_t stored) {
    const uint32_t size = (stored & 0x7fffU) << 13;
    const auto finite = std::bit_cast<uint32_t>(std::bit_cast<float>(size) * 0x1p112F);
    return std::bit_cast<float>((size >= 31U << 23 ? size | 0x7f800000 : finite) | (stored & 0x8000U) << 16);
  }
  // Adding a power of two whose last digit is the result's leaves the rounded fraction in the sum's low bits.
  static uint16_t store(float value) {
    constexpr uint32_t kLeastNormal = 113U << 23;
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t exponent = std::max(bits & 0x7f800000, kLeastNormal);
    const uint32_t power = exponent + (13U << 23);
    const uint32_t units = std::bit_cast<uint32_t>(std::abs(value) + std::bit_cast<float>(power)) - power;
    const uint32_t size = std::abs(value) >= 65520 ? 0x7c00 : ((exponent - kLeastNormal) >> 13) + units;
    return std::isnan(value) ? 0x7e00 : size | (bits >> 16 & 0x8000);
  }
};

// As float8 and the wider unsigned types are. Only ATen computes with them, so no value of one is ever partial.
constexpr bool lacks_format(DType dtype) { return dtype > DType::kBFloat16; }

// A complex number counts as two reals.
template <class Visit>
[[gnu::always_inline]] inline void with_format(DType dtype, Visit visit) {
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
  fail("there is no such element type");
}

}  // namespace meshwright
