#pragma once

#include <string>

#include "ops/formula.h"

namespace meshwright {

// All that a formula's GPU kernel is compiled for. Sizes, strides and numbers come with each launch, so a new shape
// seldom needs a new kernel.
struct FormulaVariant {
  // How the elements of an operand lie that one thread takes.
  enum class Access : uint8_t {
    kDense,       // As the walk goes, throughout.
    kSideBySide,  // One aligned vector.
    kRepeated,
    kScattered,
  };
  // The walk is a matrix, and the formula's last results may be summed along one of its sides.
  enum class Sums : uint8_t { kNone, kOfColumns, kOfRows };
  struct Operand {
    DType dtype;
    Access access;

    auto operator<=>(const Operand&) const = default;
  };

  int dims = 1;
  int width = 1;  // Elements for each thread.
  bool wide_index = false;
  bool many_members = false;
  Sums sums = Sums::kNone;
  int numbers = 0;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;  // Those that are not summed.

  auto operator<=>(const FormulaVariant&) const = default;
};

struct FormulaSource {
  std::string text;
  int64_t words = 0;    // For each member, as formula.cuh explains. The numbers follow the inputs and the outputs.
  int64_t members = 1;  // The kernel always takes words for so many.
};

FormulaSource write_formula(const Formula& formula, const FormulaVariant& variant);

}  // namespace meshwright
