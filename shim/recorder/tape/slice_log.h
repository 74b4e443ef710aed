#pragma once

#include <array>
#include <cstdint>
#include <map>

namespace meshwright {

// Remembers the slices of segments that have the same ops.
//
// A slice of whole blocks, such as Q from QKV, is spelled with the block as a dimension, which can then be split. But
// one that changes, such as the first n rows of a table, has such blocks only by accident. It is spelled without, so
// that its graphs differ in nothing but their numbers.
class SliceLog {
 public:
  struct Slice {
    int64_t extent = 0;
    int64_t start = 0;
    int64_t length = 0;

    bool operator==(const Slice&) const = default;
  };

  // The slices that follow are those of this operand.
  void begin(size_t step, size_t operand) { place_ = {step, operand, 0}; }
  // Gives the largest block, or else the one that the storage's own dimensions make.
  int64_t choose_block(const Slice& slice, int64_t largest, int64_t own);
  // It changes when a slice comes to be spelled in another way than before.
  int spelling() const { return spelling_; }

 private:
  struct Seen {
    Slice first;
    bool had_larger_block = false;
    bool changes = false;
  };

  std::map<std::array<size_t, 3>, Seen> seen_;
  std::array<size_t, 3> place_{};
  int spelling_ = 0;
};

}  // namespace meshwright
