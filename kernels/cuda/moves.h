#pragma once

#include "kernels/cuda/gpu.h"

namespace meshwright {

// The GPU's kernels for boxing. They give the same bits as those of Slice and of comm/collectives/reduce.h. All are
// loaded at once, as loading one can wait for every stream, and so for a transfer that is itself waiting.
class GpuMoves {
 public:
  // So many terms are combined at a time. Between two lots, the running result is rounded to its type.
  static constexpr size_t kMostTerms = 124;

  explicit GpuMoves(Gpu& gpu);

  void pack(const Slice& slice, const std::byte* piece, std::byte* packed, Gpu::Queue stream) const;
  void unpack(const Slice& slice, const std::byte* packed, std::byte* piece, Gpu::Queue stream) const;
  void reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype, Reduction reduction,
              Gpu::Queue stream) const;
  // `element` has the bytes of one, or of half a complex one, at its start.
  void fill(std::span<std::byte> result, DType dtype, int64_t element, Gpu::Queue stream) const;

 private:
  void move(const Slice& slice, const std::byte* piece, const std::byte* packed, bool packs, Gpu::Queue stream) const;
  void combine(std::span<std::byte> result, DType dtype, Reduction reduction, size_t terms,
               std::span<const int64_t> rest, Gpu::Queue stream) const;

  Gpu& gpu_;
  Gpu::Function move_;
  Gpu::Function combine_;
};

}  // namespace meshwright
