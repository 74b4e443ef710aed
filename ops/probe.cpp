#include "ops/probe.h"

#include <algorithm>

namespace meshwright {
namespace {

constexpr size_t kProbeRow = 18;
constexpr int64_t kProbeFailed = -1;

}  // namespace

TensorType probe_type(size_t results) { return {DType::kInt64, {static_cast<int64_t>(results * kProbeRow)}}; }

void encode_probe(const std::optional<std::vector<TensorType>>& types, std::span<int64_t> numbers) {
  std::ranges::fill(numbers, kProbeFailed);
  auto fits = [](const TensorType& type) { return is_known(type.dtype) && type.shape.size() + 2 <= kProbeRow; };
  if (!types || types->size() * kProbeRow != numbers.size() || !std::ranges::all_of(*types, fits)) return;
  for (const TensorType& type : *types) {
    numbers[0] = static_cast<int64_t>(type.dtype);
    numbers[1] = type.rank();
    std::ranges::copy(type.shape, numbers.begin() + 2);
    numbers = numbers.subspan(kProbeRow);
  }
}

std::optional<std::vector<TensorType>> decode_probe(std::span<const int64_t> numbers) {
  std::vector<TensorType> types;
  for (; !numbers.empty(); numbers = numbers.subspan(kProbeRow)) {
    if (numbers[0] == kProbeFailed) return std::nullopt;
    const std::span<const int64_t> sizes = numbers.subspan(2, numbers[1]);
    types.push_back({static_cast<DType>(numbers[0]), {sizes.begin(), sizes.end()}});
  }
  return types;
}

}  // namespace meshwright
