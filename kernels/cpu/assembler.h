#pragma once

#include <memory>

#include "kernels/cpu/pointwise.h"

namespace meshwright {

// A formula's program as one loop of AVX-512 instructions, whose tiles are registers. It is for single precision and
// one signature, and gives the interpreter's bits.
class Routine {
 public:
  static constexpr int64_t kLanes = 16;

  struct Operand {
    DType dtype = DType::kFloat32;  // Or bf16, fp16 or bool.
    bool moves = true;              // Along a row. Otherwise one element stands for the whole row.
    auto operator<=>(const Operand&) const = default;
  };
  // The inputs, the outputs, and then the sums' totals, which are doubles.
  struct Signature {
    std::vector<Operand> operands;
    size_t inputs = 0;
    auto operator<=>(const Signature&) const = default;
  };
  // An operand's row, and the bytes from there to the next.
  struct Cursor {
    const std::byte* row = nullptr;
    int64_t step = 0;
  };

  // Null where the processor lacks the instructions, or the program needs more registers.
  static std::unique_ptr<Routine> assemble(const Pointwise::Program& program, const Signature& signature);

  virtual ~Routine() = default;
  // For at least one row. It moves the cursors on.
  virtual void run(Cursor* cursors, const double* numbers, int64_t length, int64_t rows) const = 0;
};

}  // namespace meshwright
