// The pointwise ops that formulas know, each spelled in terms. tests/on_device/test_fusion.py checks every entry
// against PyTorch.
#include <algorithm>
#include <numbers>
#include <unordered_map>

#include <cmath>
#include "ir/formula.h"
#include "ir/ops.h"

namespace meshwright {

// One op's arguments as terms, with arithmetic on them.
class Spelling {
 public:
  struct Real {
    Spelling* in;
    int term;

    Real apply(Opcode opcode) const { return {in, in->builder_.add(opcode, term)}; }
    Real apply(Opcode opcode, Real other) const { return {in, in->builder_.add(opcode, term, other.term)}; }
    Real select(Real yes, Real no) const { return {in, in->builder_.add(Opcode::kSelect, term, yes.term, no.term)}; }
    Real plus(Real a, Real b) const { return {in, in->builder_.add(Opcode::kMultiplyAdd, a.term, b.term, term)}; }
    Real rounded(DType dtype) const {
      if (!is_floating(dtype) || item_size(dtype) > 2) return *this;
      return {in, in->builder_.add(Opcode::kRound, term, static_cast<int>(dtype))};
    }
    Real operator-() const { return apply(Opcode::kNegate); }
    Real operator+(Real other) const { return apply(Opcode::kAdd, other); }
    Real operator-(Real other) const { return apply(Opcode::kSubtract, other); }
    Real operator*(Real other) const { return apply(Opcode::kMultiply, other); }
    Real operator/(Real other) const { return apply(Opcode::kDivide, other); }
    Real operator<(Real other) const { return apply(Opcode::kLess, other); }
    Real operator<=(Real other) const { return apply(Opcode::kLessOrEqual, other); }
  };

  Spelling(FormulaBuilder& builder, const Op& op) : builder_(builder), op_(op) {}

  Real operator()(double number) { return {this, builder_.number(number)}; }
  Real operator[](size_t arg) {
    const bool is_tensor = std::holds_alternative<TensorArg>(op_.args[arg]);
    return {this, is_tensor ? builder_.read(input(arg)) : builder_.number(op_.args[arg])};
  }
  bool has(size_t arg) const {
    const bool is_tensor = std::holds_alternative<TensorArg>(op_.args[arg]);
    return is_tensor ? input(arg) != kNoValue : !std::holds_alternative<std::monostate>(op_.args[arg]);
  }
  // An argument that is compared with the first input, and so takes its type.
  Real bound(size_t arg) { return (*this)[arg].rounded(builder_.dtype_of_(op_.inputs[0])); }
  bool is_one(size_t arg) const { return op_.args[arg] == Arg(int64_t{1}) || op_.args[arg] == Arg(1.0); }
  Real scaled(Real x, size_t factor) { return is_one(factor) ? x : x * (*this)[factor]; }
  DType result_type() const { return builder_.dtype_of_(op_.outputs[0]); }
  bool says(size_t arg, const char* text) const { return op_.arg<std::string>(arg) == text; }

 private:
  ValueId input(size_t arg) const { return op_.inputs[std::count(&op_.args[0], &op_.args[arg], Arg(TensorArg{}))]; }

  FormulaBuilder& builder_;
  const Op& op_;
};

namespace {

using enum Opcode;
using Real = Spelling::Real;
using S = Spelling;

struct Entry {
  enum Kind : uint8_t {
    kArithmetic,  // Its result is real.
    kComparison,  // Its operands are.
    kLogic,       // Its operands and result are flags.
  };

  static constexpr size_t kAnyCount = 0;

  size_t args;
  Real (*spell)(S&);
  Kind kind = kArithmetic;
};

template <Opcode kOpcode>
Real of_one(S& s) {
  return s[0].apply(kOpcode);
}
template <Opcode kOpcode>
Real of_two(S& s) {
  return s[0].apply(kOpcode, s[1]);
}

Real logistic(S& s, Real x) { return s(1) / (s(1) + (-x).apply(kExp)); }
Real negation(S& s) { return s(1) - s[0]; }
Real sign(S& s) { return (s(0) < s[0]) - (s[0] < s(0)); }

// As in ATen, the product with alpha neither rounds nor overflows by itself.
Real sum(S& s) { return s.is_one(2) ? s[0] + s[1] : s[0].plus(s[1], s[2]); }
Real difference(S& s, Real from, Real taken) { return s.is_one(2) ? from - taken : from.plus(taken, -s[2]); }

// ATen takes a power of a half for a square root, which has no value at minus infinity, except in half precision.
Real power(S& s) {
  if (s.result_type() != DType::kFloat16) return s[0].apply(kPower, s[1]);
  const Real is_root_of_infinity = s[0].apply(kEqual, s(-INFINITY)) * s[1].apply(kAbs).apply(kEqual, s(0.5));
  return is_root_of_infinity.select(-s[0], s[0]).apply(kPower, s[1]);
}

// From the nearer end, so that weights of 0 and 1 give the ends exactly.
Real lerp(S& s) {
  const Real near_start = s[2].apply(kAbs) < s(0.5);
  return near_start.select(s[0], s[1]) + near_start.select(s[2], s[2] - s(1)) * (s[1] - s[0]);
}

Real clamp(S& s) {
  const Real raised = s.has(1) ? s[0].apply(kMaximum, s[1]) : s[0];
  return s.has(2) ? raised.apply(kMinimum, s[2]) : raised;
}

constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

// Twice the normal distribution's, less one.
Real gelu_gate(S& s, Real x, bool by_tanh) {
  if (by_tanh) return (s(kGeluScale) * (x + s(kGeluCubic) * x * x * x)).apply(kTanh);
  return (x * s(1 / std::numbers::sqrt2)).apply(kErf);
}

Real gelu_backward(S& s) {
  const Real x = s[1];
  const bool by_tanh = s.says(2, "tanh");
  const Real gate = gelu_gate(s, x, by_tanh);
  const Real slope =
      by_tanh ? (s(1) - gate * gate) * (s(1) + s(3 * kGeluCubic) * x * x) : (s(-0.5) * x * x).apply(kExp);
  return s[0] * s(0.5) * (s(1) + gate + x * s(kGeluScale) * slope);
}

Real silu_backward(S& s) {
  const Real gate = logistic(s, s[1]);
  return s[0] * gate * (s(1) + s[1] * (s(1) - gate));
}

// From 0 at -3 to 6 at 3.
Real ramp(S& s, Real x) { return (x + s(3)).apply(kMaximum, s(0)).apply(kMinimum, s(6)); }

Real hardtanh_backward(S& s) { return ((s[2] < s[1]) * (s[1] < s[3])).select(s[0], s(0)); }
Real hardsigmoid_backward(S& s) { return (s[1].apply(kAbs) < s(3)).select(s[0] * s(1.0 / 6), s(0)); }
Real hardswish_backward(S& s) {
  return (s[1] <= s(-3)).select(s(0), (s(3) <= s[1]).select(s[0], s[0] * (s[1] / s(3) + s(0.5))));
}

const Entry* find_entry(const Op& op) {
  static const std::unordered_map<std::string_view, Entry> table = {
      {ops::kCast, {1, [](S& s) { return s[0]; }}},
      {ops::kFull, {Entry::kAnyCount, [](S& s) { return s[0]; }}},
      {ops::kLogSoftmax, {3, [](S& s) { return s[0] - s[1] - s[2]; }}},
      {ops::kLogSoftmaxBackward, {3, [](S& s) { return s[0] - s[1].apply(kExp) * s[2]; }}},
      {"aten::add", {3, sum}},
      {"aten::sub", {3, [](S& s) { return difference(s, s[0], s[1]); }}},
      {"aten::rsub", {3, [](S& s) { return difference(s, s[1], s[0]); }}},
      {"aten::mul", {2, of_two<kMultiply>}},
      {"aten::div", {2, of_two<kDivide>}},
      {"aten::pow", {2, power}},
      {"aten::maximum", {2, of_two<kMaximum>}},
      {"aten::minimum", {2, of_two<kMinimum>}},
      {"aten::clamp_min", {2, of_two<kMaximum>}},
      {"aten::clamp_max", {2, of_two<kMinimum>}},
      {"aten::clamp", {3, clamp}},
      {"aten::addcmul", {4, [](S& s) { return s[0].plus(s.scaled(s[1], 3), s[2]); }}},
      {"aten::addcdiv", {4, [](S& s) { return s[0] + s.scaled(s[1], 3) / s[2]; }}},
      {"aten::lerp", {3, lerp}},
      {"aten::neg", {1, of_one<kNegate>}},
      {"aten::abs", {1, of_one<kAbs>}},
      {"aten::sign", {1, sign}},
      {"aten::sgn", {1, sign}},
      {"aten::sqrt", {1, of_one<kSqrt>}},
      {"aten::rsqrt", {1, [](S& s) { return s(1) / s[0].apply(kSqrt); }}},
      {"aten::reciprocal", {1, [](S& s) { return s(1) / s[0]; }}},
      {"aten::exp", {1, of_one<kExp>}},
      {"aten::log", {1, of_one<kLog>}},
      {"aten::erf", {1, of_one<kErf>}},
      {"aten::tanh", {1, of_one<kTanh>}},
      {"aten::tanh_backward", {2, [](S& s) { return s[0] * (s(1) - s[1] * s[1]); }}},
      {"aten::sigmoid", {1, [](S& s) { return logistic(s, s[0]); }}},
      {"aten::sigmoid_backward", {2, [](S& s) { return s[0] * (s(1) - s[1]) * s[1]; }}},
      {"aten::silu", {1, [](S& s) { return s[0] / (s(1) + (-s[0]).apply(kExp)); }}},
      {"aten::silu_backward", {2, silu_backward}},
      {"aten::gelu", {2, [](S& s) { return s[0] * s(0.5) * (s(1) + gelu_gate(s, s[0], s.says(1, "tanh"))); }}},
      {"aten::gelu_backward", {3, gelu_backward}},
      {"aten::relu", {1, [](S& s) { return s[0].apply(kMaximum, s(0)); }}},
      {"aten::threshold_backward", {3, [](S& s) { return (s[1] <= s[2]).select(s(0), s[0]); }}},
      {"aten::hardtanh", {3, clamp}},
      {"aten::hardtanh_backward", {4, hardtanh_backward}},
      {"aten::hardsigmoid", {1, [](S& s) { return ramp(s, s[0]) / s(6); }}},
      {"aten::hardsigmoid_backward", {2, hardsigmoid_backward}},
      {"aten::hardswish", {1, [](S& s) { return s[0] * ramp(s, s[0]) / s(6); }}},
      {"aten::hardswish_backward", {2, hardswish_backward}},
      {"aten::leaky_relu", {2, [](S& s) { return (s(0) < s[0]).select(s[0], s[0] * s[1]); }}},
      {"aten::leaky_relu_backward", {4, [](S& s) { return (s(0) < s[1]).select(s[0], s[0] * s[2]); }}},
      {"aten::native_dropout_backward", {3, [](S& s) { return s[0] * s[1] * s[2]; }}},
      {"aten::where", {3, [](S& s) { return s[0].select(s[1], s[2]); }}},
      {"aten::masked_fill", {3, [](S& s) { return s[1].select(s[2], s[0]); }}},
      {"aten::lt", {2, [](S& s) { return s[0] < s.bound(1); }, Entry::kComparison}},
      {"aten::le", {2, [](S& s) { return s[0] <= s.bound(1); }, Entry::kComparison}},
      {"aten::gt", {2, [](S& s) { return s.bound(1) < s[0]; }, Entry::kComparison}},
      {"aten::ge", {2, [](S& s) { return s.bound(1) <= s[0]; }, Entry::kComparison}},
      {"aten::eq", {2, [](S& s) { return s[0].apply(kEqual, s.bound(1)); }, Entry::kComparison}},
      {"aten::ne", {2, [](S& s) { return s(1) - s[0].apply(kEqual, s.bound(1)); }, Entry::kComparison}},
      {"aten::logical_not", {1, negation, Entry::kLogic}},
      {"aten::bitwise_not", {1, negation, Entry::kLogic}},
      {"aten::logical_and", {2, of_two<kMinimum>, Entry::kLogic}},
      {"aten::logical_or", {2, of_two<kMaximum>, Entry::kLogic}},
  };
  const auto found = table.find(op.family());
  if (found == table.end() || op.outputs.size() != 1) return nullptr;
  return found->second.args == op.args.size() || found->second.args == Entry::kAnyCount ? &found->second : nullptr;
}

}  // namespace

bool is_pointwise(const Op& op) { return find_entry(op) != nullptr; }

std::optional<DType> formula_precision(const Op& op, const DTypeOf& dtype_of) {
  const Entry* entry = find_entry(op);
  if (entry == nullptr || op.outputs[0] == kNoValue) return std::nullopt;
  auto all_inputs = [&](auto holds) {
    return std::ranges::all_of(op.inputs, [&](ValueId value) { return value == kNoValue || holds(dtype_of(value)); });
  };
  DType real = dtype_of(op.outputs[0]);
  bool suits = is_floating(real) && all_inputs(std::not_fn(is_complex));
  if (entry->kind == Entry::kLogic) {
    suits = real == DType::kBool && all_inputs([](DType dtype) { return dtype == DType::kBool; });
  } else if (entry->kind == Entry::kComparison) {
    real = dtype_of(op.inputs.at(0));
    suits = is_floating(real) && all_inputs([&](DType dtype) { return dtype == real; });
  }
  if (!suits) return std::nullopt;
  return real == DType::kFloat64 ? real : DType::kFloat32;
}

void FormulaBuilder::append(const Op& op) {
  Spelling spelling(*this, op);
  const int term = find_entry(op)->spell(spelling).rounded(dtype_of_(op.outputs[0])).term;
  terms_[op.outputs[0]] = term;
}

}  // namespace meshwright
