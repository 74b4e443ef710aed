#pragma once

#include <span>

#include "kernels/common/walk.h"
#include "ops/formula.h"

namespace meshwright {

// Evaluates a formula in one pass over its operands. It works tile by tile, each term in a vectorised loop of its own,
// so that what lies between the terms never leaves the first-level cache.
class Pointwise {
 public:
  static constexpr int64_t kTile = 512;

  explicit Pointwise(const Formula& formula);

  // For the elements from `begin` up to `end`. Several threads may call it at once.
  void run(const Walk& operands, int64_t begin, int64_t end) const;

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
