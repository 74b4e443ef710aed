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

// Indexed by DType. Those without a name in it are only stored, moved and cast, so no code asks for one of them.
constexpr auto kTraits = [] {
  constexpr std::pair<size_t, Traits> kNumbered[] = {
      {0, {"u8", 1}},       {1, {"i8", 1}},    {2, {"i16", 2}},   {3, {"i32", 4}},   {4, {"i64", 8}},
      {5, {"f16", 2}},      {6, {"f32", 4}},   {7, {"f64", 8}},   {9, {"c64", 8}},   {10, {"c128", 16}},
      {11, {"bool", 1}},    {15, {"bf16", 2}}, {23, {"e5m2", 1}}, {24, {"e4m3", 1}}, {25, {"uz_e5m2", 1}},
      {26, {"uz_e4m3", 1}}, {27, {"u16", 2}},  {28, {"u32", 4}},  {29, {"u64", 8}}};
  std::array<Traits, 30> all{};
  for (const auto& [number, each] : kNumbered) all.at(number) = each;
  return all;
}();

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
