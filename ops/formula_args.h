#pragma once

#include <algorithm>

#include "ops/formula.h"

namespace meshwright {

// A term of a formula that is being built, with arithmetic on it.
struct Real {
  FormulaBuilder* in;
  int term;

  Real apply(Opcode opcode) const { return {in, in->add(opcode, term)}; }
  Real apply(Opcode opcode, Real other) const { return {in, in->add(opcode, term, other.term)}; }
  Real select(Real yes, Real no) const { return {in, in->add(Opcode::kSelect, term, yes.term, no.term)}; }
  Real plus(Real a, Real b) const { return {in, in->add(Opcode::kMultiplyAdd, a.term, b.term, term)}; }
  Real rounded(DType dtype) const {
    if (!is_floating(dtype) || item_size(dtype) > 2) return *this;
    return {in, in->add(Opcode::kRound, term, static_cast<int>(dtype))};
  }
  Real operator-() const { return apply(Opcode::kNegate); }
  Real operator+(Real other) const { return apply(Opcode::kAdd, other); }
  Real operator-(Real other) const { return apply(Opcode::kSubtract, other); }
  Real operator*(Real other) const { return apply(Opcode::kMultiply, other); }
  Real operator/(Real other) const { return apply(Opcode::kDivide, other); }
  Real operator<(Real other) const { return apply(Opcode::kLess, other); }
  Real operator<=(Real other) const { return apply(Opcode::kLessOrEqual, other); }
};

// One op's arguments as terms.
class FormulaArgs {
 public:
  FormulaArgs(FormulaBuilder& builder, const Op& op) : builder_(builder), op_(op) {}

  Real operator()(double number) { return {&builder_, builder_.number(number)}; }
  Real operator[](size_t arg) {
    const bool is_tensor = std::holds_alternative<TensorArg>(op_.args[arg]);
    return {&builder_, is_tensor ? builder_.read(input(arg)) : builder_.number(op_.args[arg])};
  }
  bool has(size_t arg) const {
    const bool is_tensor = std::holds_alternative<TensorArg>(op_.args[arg]);
    return is_tensor ? input(arg) != kNoValue : !std::holds_alternative<std::monostate>(op_.args[arg]);
  }
  // An argument that is compared with the first input, and so takes its type.
  Real bound(size_t arg) { return (*this)[arg].rounded(builder_.dtype_of_(op_.inputs[0])); }
  bool is_one(size_t arg) const { return meshwright::is_one(op_.args[arg]); }
  Real scaled(Real x, size_t factor) { return is_one(factor) ? x : x * (*this)[factor]; }
  DType result_type() const { return builder_.dtype_of_(op_.outputs[0]); }
  bool says(size_t arg, const char* text) const { return op_.arg<std::string>(arg) == text; }

 private:
  ValueId input(size_t arg) const { return op_.inputs[std::count(&op_.args[0], &op_.args[arg], Arg(TensorArg{}))]; }

  FormulaBuilder& builder_;
  const Op& op_;
};

namespace ops {
using S = FormulaArgs;
}

}  // namespace meshwright
