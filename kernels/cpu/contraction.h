#pragma once

#include <array>
#include <cstdint>

namespace meshwright {

// One of a matrix product's three indices, which may stand for several dimensions. Each steps through two operands.
class Index {
 public:
  struct Dimension {
    int64_t extent = 1;
    std::array<int64_t, 2> strides{};
  };
  static constexpr int kMostDimensions = 4;

  Index() = default;
  Index(int64_t extent, int64_t first_stride, int64_t second_stride) { nest({extent, {first_stride, second_stride}}); }

  // Adds a dimension inside all others.
  void nest(const Dimension& inner);
  int64_t extent() const { return extent_; }
  // Of the innermost dimension.
  int64_t stride(int operand) const { return count_ == 0 ? 1 : dimensions_[count_ - 1].strides[operand]; }
  Index swapped() const;
  // Where the values from `first` on lie in the two operands.
  void list_offsets(int64_t first, int64_t count, int64_t* in_first, int64_t* in_second) const;

 private:
  std::array<Dimension, kMostDimensions> dimensions_;
  int count_ = 0;
  int64_t extent_ = 1;
};

// c[row, column] = the sum over depth of a[row, depth] * b[depth, column], in single precision. As the indices can
// have several dimensions with any strides, a convolution and its gradients are such products too.
//
// It is fastest where c's columns lie side by side. The order of a sum does not depend on the number of threads.
struct Contraction {
  Index rows;     // In a and c.
  Index columns;  // In b and c.
  Index depth;    // In a and b.
  const float* a = nullptr;
  const float* b = nullptr;
  float* c = nullptr;
  const float* bias = nullptr;  // For each column, if any.
  bool accumulates = false;     // It adds to what c holds, and has no bias.
};

// The widths of vector that it is compiled for, in floats.
enum class Lanes : uint8_t { kFour = 4, kEight = 8, kSixteen = 16 };
Lanes widest_lanes();

// A large one uses all of the process's threads, unless it is called from one of them. Each thread keeps 2 MiB.
void contract(const Contraction& given, Lanes lanes = widest_lanes());

}  // namespace meshwright
