#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "ir/graph.h"

// Single-precision oneDNN primitives, on plain pointers. PyTorch ships the headers of another oneDNN version, so the
// two must never meet in one file. oneDNN picks its vector instructions when it runs.
namespace meshwright::onednn {

struct Array {
  Shape shape;
  Ints strides;
};

class Primitive {
 public:
  virtual ~Primitive() = default;
  virtual size_t scratch_bytes() const = 0;
  // The result is written row-major. Scratch memory must be aligned to 64 bytes.
  virtual void run(std::span<const void* const> inputs, void* result, std::byte* scratch) const = 0;
};

// Each returns null if oneDNN has only its slow reference code for the case.

// Inputs: a, b and, if asked for, a bias for each column. There may be a leading batch dimension.
std::shared_ptr<const Primitive> matmul(const Array& a, const Array& b, bool bias);

struct Convolution {
  enum class Pass : uint8_t {
    kForward,     // Inputs: x, weight and perhaps bias.
    kInputGrad,   // Inputs: the gradient of y, and weight.
    kWeightGrad,  // Inputs: the gradient of y, and x.
  };

  Pass pass = Pass::kForward;
  Shape x, weight, y;  // All row-major.
  Ints stride, padding, dilation;
  int64_t groups = 1;
  bool bias = false;
};

std::shared_ptr<const Primitive> convolution(const Convolution& problem);

}  // namespace meshwright::onednn
