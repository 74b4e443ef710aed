#include "ir/tensor_type.h"

#include <array>
#include <functional>
#include <numeric>

#include "base/error.h"

namespace meshwright {
namespace {

struct Traits {
  const char* name = nullptr;
  int64_t size = 0;
};

// Indexed by DType. The gaps are c10's half-precision complex and quantized types.
constexpr std::array<Traits, 16> kTraits = {
    Traits{"u8", 1}, {"i8", 1},    {"i16", 2},  {"i32", 4}, {"i64", 8}, {"f16", 2}, {"f32", 4}, {"f64", 8}, {},
    {"c64", 8},      {"c128", 16}, {"bool", 1}, {},         {},         {},         {"bf16", 2}};

const Traits& traits(DType dtype) { return kTraits.at(static_cast<size_t>(dtype)); }

}  // namespace

bool is_known(DType dtype) { return static_cast<size_t>(dtype) < kTraits.size() && traits(dtype).size > 0; }

int64_t item_size(DType dtype) { return traits(dtype).size; }

bool is_floating(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kFloat32 || dtype == DType::kFloat64;
}

bool is_complex(DType dtype) { return dtype == DType::kComplex64 || dtype == DType::kComplex128; }

int64_t product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << traits(dtype).name; }

std::ostream& operator<<(std::ostream& out, const TensorType& type) {
  return out << type.dtype << '[' << join(type.shape, ",") << ']';
}

}  // namespace meshwright
