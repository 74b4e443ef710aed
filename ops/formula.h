#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>

#include "ir/graph.h"

namespace meshwright {

// Every term is a real number, and a flag is 0 or 1.
enum class Opcode : uint8_t {
  kInput,   // The element of tensor number a.
  kNumber,  // Number a among the op's arguments.
  kRound,   // Term a, to the precision of the DType in b.
  // Of term a.
  kNegate,
  kAbs,
  kSqrt,
  kExp,
  kLog,
  kTanh,
  kErf,
  // Of terms a and b. NaN wins a maximum or minimum.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kPower,
  kMaximum,
  kMinimum,
  kLess,
  kLessOrEqual,
  kEqual,
  // Of terms a, b and c.
  kMultiplyAdd,  // a * b + c, rounded once.
  kSelect,       // Term b where term a is not 0, and elsewhere term c.
};

struct Term {
  Opcode opcode = Opcode::kInput;
  std::array<int, 3> operands{};

  // How many of its operands are earlier terms.
  int arity() const {
    if (opcode < Opcode::kRound) return 0;
    if (opcode < Opcode::kAdd) return 1;
    return opcode < Opcode::kMultiplyAdd ? 2 : 3;
  }
  auto operator<=>(const Term&) const = default;
};

// What a chain of pointwise ops computes for each element.
struct Formula {
  DType precision = DType::kFloat32;  // Or kFloat64.
  std::vector<Term> terms;
  std::vector<int> results;  // Terms, by output. None is a bare input or number.

  // By term: whether it depends on no tensor.
  std::vector<bool> uniform_terms() const;
};

// Throws if the op's encoding is not sound.
Formula formula_of(const Op& fused);

using DTypeOf = std::function<DType(ValueId)>;

// Whether each element of the result depends only on the same element of each input, as far as formulas know.
bool is_pointwise(const Op& op);
// The precision of a formula that can take the op in. Nothing if none can.
std::optional<DType> formula_precision(const Op& op, const DTypeOf& dtype_of);

// Spells a chain of ops of one precision as one fused op. Each op still rounds to its own type.
class FormulaBuilder {
 public:
  FormulaBuilder(DType precision, DTypeOf dtype_of) : formula_{precision}, dtype_of_(std::move(dtype_of)) {}

  void append(const Op& op);
  // `outputs` are among the ops' results, and one may stand there twice.
  Op finish(std::vector<ValueId> outputs) &&;

 private:
  friend class FormulaArgs;
  friend struct Real;

  int add(Opcode opcode, int a, int b = 0, int c = 0);
  int number(Arg value);
  int read(ValueId value);

  Formula formula_;
  DTypeOf dtype_of_;
  std::map<ValueId, int> terms_;
  std::vector<ValueId> inputs_;
  std::vector<Arg> numbers_;
};

}  // namespace meshwright
