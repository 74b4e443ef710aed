#pragma once

#include <span>

#include "ir/formula.h"

namespace meshwright {

// Evaluates a formula in one pass over its operands. It works tile by tile, each term in a vectorised loop of its own,
// so that what lies between the terms never leaves the first-level cache.
class Pointwise {
 public:
  static constexpr int64_t kTile = 512;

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
  struct Operands {
    Shape shape;
    std::vector<Input> inputs;
    std::vector<double> numbers;
    std::vector<Output> outputs;
    // The formula's last results are added to these instead, which repeat as an input may. `simplify` ignores them.
    std::vector<double*> sums;
    Ints sum_strides;

    // Merges the dimensions that every input steps through evenly. `run` needs it.
    void simplify();
  };

  explicit Pointwise(const Formula& formula);

  // For the elements from `begin` up to `end`. Several threads may call it at once.
  void run(const Operands& operands, int64_t begin, int64_t end) const;

  // One loop. Its operands and its result are slots: first the tiles, and then the terms that are the same for all
  // elements.
  struct Loop {
    // A sum or difference may take in the product that is its second operand.
    enum class Product : uint8_t { kNone, kAdded, kSubtracted };

    Term term;
    Product product = Product::kNone;
    int result = 0;
  };
  struct Program {
    std::vector<Loop> once;
    std::vector<Loop> each_tile;
    std::vector<int> results;
    int tiles = 0;
    int slots = 0;
  };

 private:
  DType precision_;
  Program program_;
};

}  // namespace meshwright
