#pragma once

#include <cstdint>
#include <iosfwd>
#include <span>
#include <vector>

namespace meshwright {

// Numbered as c10::ScalarType is, so that the two convert by a cast.
enum class DType : uint8_t {
  kUInt8 = 0,
  kInt8 = 1,
  kInt16 = 2,
  kInt32 = 3,
  kInt64 = 4,
  kFloat16 = 5,
  kFloat32 = 6,
  kFloat64 = 7,
  kComplex64 = 9,
  kComplex128 = 10,
  kBool = 11,
  kBFloat16 = 15,
};

bool is_known(DType dtype);
int64_t item_size(DType dtype);
bool is_floating(DType dtype);
bool is_complex(DType dtype);
inline bool is_16_bit_real(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

using Shape = std::vector<int64_t>;

int64_t product(std::span<const int64_t> sizes);

struct TensorType {
  DType dtype = DType::kFloat32;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t elements() const { return product(shape); }
  int64_t bytes() const { return elements() * item_size(dtype); }
  auto operator<=>(const TensorType&) const = default;
};

std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, const TensorType& type);

}  // namespace meshwright
