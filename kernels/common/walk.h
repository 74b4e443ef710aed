#pragma once

#include "ir/graph.h"

namespace meshwright {

// A formula's operands, along the dimensions that it steps through.
struct Walk {
  struct Input {
    const void* data = nullptr;
    DType dtype = DType::kFloat32;
    Ints strides;  // 0 along a dimension that it repeats.
  };
  // Row-major. It may be the very memory of an input that is row-major too, and has elements of its size.
  struct Output {
    void* data = nullptr;
    DType dtype = DType::kFloat32;
  };

  Shape shape;
  std::vector<Input> inputs;
  std::vector<double> numbers;
  std::vector<Output> outputs;
  // The formula's last results are added to these instead, which repeat as an input may. `simplify` ignores them.
  std::vector<double*> sums;
  Ints sum_strides;

  // Merges the dimensions that every input steps through evenly. Kernels need that.
  void simplify();
};

}  // namespace meshwright
