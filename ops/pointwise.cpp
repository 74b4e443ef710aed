// Ops that treat each element alone. tests/on_device/test_fusion.py checks every formula against PyTorch.
#include "ops/pointwise.h"

#include <cmath>
#include <numbers>
#include <sstream>

#include "ops/formula_args.h"
#include "ops/registry.h"

namespace meshwright::ops {
namespace {

using enum Opcode;
using enum PointwiseFormula::Kind;

// Those that run on ATen's kernels alone.
// clang-format off
constexpr const char* kWithoutFormula =
    "__lshift__ __rshift__ _conj_physical _prelu_kernel _prelu_kernel_backward acos acosh angle asin asinh atan "
    "atan2 atanh bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor ceil celu complex "
    "copysign cosh deg2rad digamma elu_backward erfc erfinv exp2 expm1 floor floor_divide fmax fmin fmod frac "
    "frexp gcd hardshrink hardshrink_backward heaviside hypot i0 igamma igammac isinf isnan isneginf isposinf lcm "
    "ldexp lgamma log10 log1p log2 logaddexp logaddexp2 logical_xor logit logit_backward mish_backward mvlgamma "
    "nan_to_num nextafter polar polygamma rad2deg remainder round signbit sinc sinh softplus_backward softshrink "
    "softshrink_backward tan threshold trunc xlogy";
constexpr const char* kSpecial =
    "special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 "
    "special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v "
    "special_chebyshev_polynomial_w special_entr special_erfcx special_hermite_polynomial_h "
    "special_hermite_polynomial_he special_i0e special_i1 special_i1e special_laguerre_polynomial_l "
    "special_legendre_polynomial_p special_log_ndtr special_modified_bessel_i0 special_modified_bessel_i1 "
    "special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri special_scaled_modified_bessel_k0 "
    "special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t "
    "special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v "
    "special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0 special_xlog1py special_zeta";
// clang-format on

void add_or_subtract(B& b) {
  b.pointwise();
  if (b.op().inputs.size() == 2) b.linear({{0, 1}});
}

// Only for a constant. A factor that arrives at run time may be infinite, as RAdam's is in its first steps, and then
// the terms of a sum would turn to NaN where the sum itself would not.
void scale(B& b) {
  b.pointwise();
  const auto* factor = b.op().args.size() == 2 ? std::get_if<double>(&b.op().args[1]) : nullptr;
  if (factor != nullptr && std::isnormal(*factor)) b.linear({{0}});
}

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

}  // namespace

void define_pointwise(Registry& op) {
  auto each = [&](const std::string& name) { return op(name + ".*").rule(pointwise); };
  std::istringstream others(concat(kWithoutFormula, ' ', kSpecial));
  for (std::string name; others >> name;) each(name);
  for (const char* name : {"sin", "cos", "elu", "softplus", "mish"}) each(name).cost(1);

  op("add.*").rule(add_or_subtract).formula(3, sum).traits({kPassesTerms});
  op("sub.*").rule(add_or_subtract).formula(3, [](S& s) { return difference(s, s[0], s[1]); });
  each("rsub").formula(3, [](S& s) { return difference(s, s[1], s[0]); });
  op("mul.*").rule(scale).formula(2, of_two<kMultiply>);
  op("div.*").rule(scale).formula(2, of_two<kDivide>).cost(0.25);
  each("pow").formula(2, power);
  each("maximum").formula(2, of_two<kMaximum>);
  each("minimum").formula(2, of_two<kMinimum>);
  each("clamp_min").formula(2, of_two<kMaximum>);
  each("clamp_max").formula(2, of_two<kMinimum>);
  each("clamp").formula(3, clamp);
  each("addcmul").formula(4, [](S& s) { return s[0].plus(s.scaled(s[1], 3), s[2]); });
  each("addcdiv").formula(4, [](S& s) { return s[0] + s.scaled(s[1], 3) / s[2]; }).cost(0.25);
  each("lerp").formula(3, lerp);
  op("neg").rule(einsum("*->*", {{0}})).formula(1, of_one<kNegate>);
  each("abs").formula(1, of_one<kAbs>);
  each("sign").formula(1, sign);
  each("sgn").formula(1, sign);
  each("sqrt").formula(1, of_one<kSqrt>).cost(0.25);
  each("rsqrt").formula(1, [](S& s) { return s(1) / s[0].apply(kSqrt); }).cost(0.25);
  each("reciprocal").formula(1, [](S& s) { return s(1) / s[0]; }).cost(0.25);
  each("exp").formula(1, of_one<kExp>).cost(0.5);
  each("log").formula(1, of_one<kLog>).cost(0.5);
  each("erf").formula(1, of_one<kErf>).cost(1);
  each("tanh").formula(1, of_one<kTanh>).cost(1);
  each("tanh_backward").formula(2, [](S& s) { return s[0] * (s(1) - s[1] * s[1]); });
  each("sigmoid").formula(1, [](S& s) { return logistic(s, s[0]); }).cost(0.5);
  each("sigmoid_backward").formula(2, [](S& s) { return s[0] * (s(1) - s[1]) * s[1]; });
  each("silu").formula(1, [](S& s) { return s[0] / (s(1) + (-s[0]).apply(kExp)); }).cost(0.5);
  each("silu_backward").formula(2, silu_backward).cost(0.5);
  each("gelu").formula(2, [](S& s) { return s[0] * s(0.5) * (s(1) + gelu_gate(s, s[0], s.says(1, "tanh"))); }).cost(1);
  each("gelu_backward").formula(3, gelu_backward).cost(1);
  each("relu").formula(1, [](S& s) { return s[0].apply(kMaximum, s(0)); });
  each("threshold_backward").formula(3, [](S& s) { return (s[1] <= s[2]).select(s(0), s[0]); });
  each("hardtanh").formula(3, clamp);
  each("hardtanh_backward").formula(4, hardtanh_backward);
  each("hardsigmoid").formula(1, [](S& s) { return ramp(s, s[0]) / s(6); });
  each("hardsigmoid_backward").formula(2, hardsigmoid_backward);
  each("hardswish").formula(1, [](S& s) { return s[0] * ramp(s, s[0]) / s(6); });
  each("hardswish_backward").formula(2, hardswish_backward);
  each("leaky_relu").formula(2, [](S& s) { return (s(0) < s[0]).select(s[0], s[0] * s[1]); });
  each("leaky_relu_backward").formula(4, [](S& s) { return (s(0) < s[1]).select(s[0], s[0] * s[2]); });
  each("native_dropout_backward").formula(3, [](S& s) { return s[0] * s[1] * s[2]; });
  each("where").formula(3, [](S& s) { return s[0].select(s[1], s[2]); }).cost(0.25);
  each("masked_fill").formula(3, [](S& s) { return s[1].select(s[2], s[0]); }).cost(0.25);
  each("lt")
      .formula(
          2, [](S& s) { return s[0] < s.bound(1); }, kComparison)
      .cost(0.25);
  each("le")
      .formula(
          2, [](S& s) { return s[0] <= s.bound(1); }, kComparison)
      .cost(0.25);
  each("gt")
      .formula(
          2, [](S& s) { return s.bound(1) < s[0]; }, kComparison)
      .cost(0.25);
  each("ge")
      .formula(
          2, [](S& s) { return s.bound(1) <= s[0]; }, kComparison)
      .cost(0.25);
  each("eq").formula(
      2, [](S& s) { return s[0].apply(kEqual, s.bound(1)); }, kComparison);
  each("ne").formula(
      2, [](S& s) { return s(1) - s[0].apply(kEqual, s.bound(1)); }, kComparison);
  each("logical_not").formula(1, negation, kLogic);
  each("bitwise_not").formula(1, negation, kLogic);
  each("logical_and").formula(2, of_two<kMinimum>, kLogic);
  each("logical_or").formula(2, of_two<kMaximum>, kLogic);
}

}  // namespace meshwright::ops
