#include "kernels/cuda/moves.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "ir/elements.h"
#include "kernels/cuda/launching.h"

namespace meshwright {
namespace {

constexpr const char* kMovesHeader = "#include \"kernels/cuda/moves.cuh\"\n";
// The last word is the type.
constexpr size_t kCombineWords = 4 + GpuMoves::kMostTerms + 1;

static_assert(static_cast<int>(Reduction::kSum) == 0 && static_cast<int>(Reduction::kMax) == 1);

std::string combine_source() {
  std::string source = concat(kMovesHeader, "MESHWRIGHT_KERNEL(", kCombineWords, ") {\n  switch (words.at[",
                              kCombineWords - 1, "]) {\n");
  for (int number = 0; number <= UINT8_MAX; ++number) {
    const auto dtype = static_cast<DType>(number);
    if (is_known(dtype) && !lacks_format(dtype))
      source += concat("    case ", number, ": return combine<", format_name(dtype), ">(words.at);\n");
  }
  return source + "  }\n}\n";
}

}  // namespace

GpuMoves::GpuMoves(Gpu& gpu)
    : gpu_(gpu),
      move_(gpu.load(
          concat(kMovesHeader, "MESHWRIGHT_KERNEL(7) {\n",
                 "  words.at[6] != 0 ? move_slice<unsigned>(words.at) : move_slice<int64_t>(words.at);\n}\n"))),
      combine_(gpu.load(combine_source())) {}

void GpuMoves::pack(const Slice& slice, const std::byte* piece, std::byte* packed, Gpu::Queue stream) const {
  move(slice, piece, packed, true, stream);
}

void GpuMoves::unpack(const Slice& slice, const std::byte* packed, std::byte* piece, Gpu::Queue stream) const {
  move(slice, piece, packed, false, stream);
}

void GpuMoves::move(const Slice& slice, const std::byte* piece, const std::byte* packed, bool packs,
                    Gpu::Queue stream) const {
  const auto bytes = static_cast<int64_t>(slice.bytes());
  if (bytes == 0) return;
  const int64_t low_bits = static_cast<int64_t>(slice.grain()) | word_of(piece) | word_of(packed) | kVectorBytes;
  const int64_t grain = low_bits & -low_bits;
  const std::array<int64_t, 7> words = {word_of(piece), word_of(packed), word_of(gpu_.table(slice, stream)),     bytes,
                                        grain,          packs ? 1 : 0,   slice.piece_bytes() < INT32_MAX ? 1 : 0};
  gpu_.launch(move_, grid_for(bytes / grain), words, stream);
}

void GpuMoves::reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype,
                      Reduction reduction, Gpu::Queue stream) const {
  std::vector<int64_t> lot;
  for (const std::byte* const& term : terms) {
    lot.push_back(word_of(term));
    if (lot.size() < kMostTerms && &term != &terms.back()) continue;
    combine(result, dtype, reduction, lot.size(), lot, stream);
    lot = {word_of(result.data())};
  }
}

void GpuMoves::fill(std::span<std::byte> result, DType dtype, int64_t element, Gpu::Queue stream) const {
  combine(result, dtype, Reduction::kSum, 0, {&element, 1}, stream);
}

void GpuMoves::combine(std::span<std::byte> result, DType dtype, Reduction reduction, size_t terms,
                       std::span<const int64_t> rest, Gpu::Queue stream) const {
  if (result.empty()) return;
  const int64_t count = std::ssize(result) / item_size(dtype) * (is_complex(dtype) ? 2 : 1);
  std::array<int64_t, kCombineWords> words = {word_of(result.data()), count, static_cast<int64_t>(reduction),
                                              static_cast<int64_t>(terms)};
  std::ranges::copy(rest, words.begin() + 4);
  words.back() = static_cast<int64_t>(dtype);
  gpu_.launch(combine_, grid_for(count), words, stream);
}

}  // namespace meshwright
