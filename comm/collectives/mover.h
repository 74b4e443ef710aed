#pragma once

#include <cstddef>
#include <span>

#include "ir/region.h"

namespace meshwright {

// What a route does to its own rank's memory. The functions are those of Slice and of reduce.h.
class Mover {
 public:
  virtual ~Mover() = default;

  virtual void pack(const Slice& slice, const std::byte* piece, std::byte* packed) = 0;
  virtual void unpack(const Slice& slice, const std::byte* packed, std::byte* piece) = 0;
  virtual void reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype,
                      Reduction reduction) = 0;
  virtual void fill_neutral(std::span<std::byte> result, DType dtype, Reduction reduction) = 0;
};

// Works on the calling thread, and has finished when it returns. Several threads may share one.
class HostMover final : public Mover {
 public:
  void pack(const Slice& slice, const std::byte* piece, std::byte* packed) override;
  void unpack(const Slice& slice, const std::byte* packed, std::byte* piece) override;
  void reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype,
              Reduction reduction) override;
  void fill_neutral(std::span<std::byte> result, DType dtype, Reduction reduction) override;
};

}  // namespace meshwright
