#include "comm/collectives/mover.h"

#include "comm/collectives/reduce.h"

namespace meshwright {

void HostMover::pack(const Slice& slice, const std::byte* piece, std::byte* packed) { slice.pack(piece, packed); }

void HostMover::unpack(const Slice& slice, const std::byte* packed, std::byte* piece) { slice.unpack(packed, piece); }

void HostMover::reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype,
                       Reduction reduction) {
  meshwright::reduce(terms, result, dtype, reduction);
}

void HostMover::fill_neutral(std::span<std::byte> result, DType dtype, Reduction reduction) {
  meshwright::fill_neutral(result, dtype, reduction);
}

}  // namespace meshwright
