#pragma once

#include <span>

#include "kernels/common/walk.h"
#include "ops/formula.h"

namespace meshwright {

class Routines;

// Evaluates a formula in one pass over its operands, as machine code where it can. Otherwise it interprets it tile by
// tile, each term in a vectorised loop of its own, so that what lies between the terms stays in the first-level cache.
class Pointwise {
 public:
  static constexpr int64_t kTile = 512;

  explicit Pointwise(const Formula& formula);

  // For the elements from `begin` up to `end`. Several threads may call it at once.
  void run(const Walk& operands, int64_t begin, int64_t end) const;
  void interpret(const Walk& operands, int64_t begin, int64_t end) const;

  // One loop. Its operands and its result are slots: first the tiles, and then the terms that are the same for all
  // elements.
  struct Loop {
    // A sum or difference may take in the product that is its second operand.
    enum class Product : uint8_t { kNone, kAdded, kSubtracted };

    Term term;
    Product product = Product::kNone;
    int result = 0;

    int arity() const { return product == Product::kNone ? term.arity() : 3; }
    auto operator<=>(const Loop&) const = default;
  };
  struct Program {
    std::vector<Loop> once;
    std::vector<Loop> each_tile;
    std::vector<int> results;
    int tiles = 0;
    int slots = 0;

    auto operator<=>(const Program&) const = default;
  };
  const Program& program() const { return program_; }

 private:
  DType precision_;
  Program program_;
  Routines* routines_ = nullptr;
};

}  // namespace meshwright
