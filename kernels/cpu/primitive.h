#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "ir/graph.h"

// Matmuls and convolutions in single precision, on plain pointers, whoever computes them.
namespace meshwright {

struct Array {
  Shape shape;
  Ints strides;

  auto operator<=>(const Array&) const = default;
};

class Primitive {
 public:
  virtual ~Primitive() = default;
  virtual size_t scratch_bytes() const = 0;
  // Scratch memory must be aligned to 64 bytes.
  //
  // A matmul's inputs are a, b and perhaps a bias for each column. It may have a leading batch dimension, and its
  // result is row-major.
  virtual void run(std::span<const void* const> inputs, void* result, std::byte* scratch) const = 0;
};

struct Convolution {
  enum class Pass : uint8_t {
    kForward,     // Inputs: x, weight and perhaps bias.
    kInputGrad,   // Inputs: the gradient of y, and weight.
    kWeightGrad,  // Inputs: the gradient of y, and x.
  };

  Pass pass = Pass::kForward;
  Array x, weight, y;  // A gradient lies as its value is said to.
  Ints stride, padding, dilation;
  int64_t groups = 1;
  bool bias = false;
};

}  // namespace meshwright
