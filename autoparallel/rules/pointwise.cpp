// Ops that treat each element alone, and ops that make elements from nothing.
#include <cmath>
#include <sstream>

#include "autoparallel/rules/registry.h"
#include "ir/ops.h"

namespace meshwright::rules {
namespace {

// clang-format off
constexpr const char* kPointwise =
    "__lshift__ __rshift__ _conj_physical _prelu_kernel _prelu_kernel_backward abs acos acosh addcdiv addcmul angle "
    "asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift "
    "bitwise_xor ceil celu clamp clamp_max clamp_min complex copysign cos cosh deg2rad digamma elu elu_backward eq "
    "erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod frac frexp gcd ge gelu gelu_backward gt "
    "hardshrink hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh "
    "hardtanh_backward heaviside hypot i0 igamma igammac isinf isnan isneginf isposinf lcm ldexp le leaky_relu "
    "leaky_relu_backward lerp lgamma log log10 log1p log2 logaddexp "
    "logaddexp2 logical_and logical_not logical_or logical_xor logit logit_backward lt masked_fill maximum minimum "
    "mish mish_backward mvlgamma nan_to_num native_dropout_backward ne nextafter polar polygamma pow rad2deg "
    "reciprocal relu remainder round rsqrt rsub sgn sigmoid sigmoid_backward sign signbit silu silu_backward sin sinc "
    "sinh softplus softplus_backward softshrink softshrink_backward sqrt tan tanh tanh_backward threshold "
    "threshold_backward trunc where xlogy";
constexpr const char* kSpecial =
    "airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u "
    "chebyshev_polynomial_v chebyshev_polynomial_w entr erfcx hermite_polynomial_h hermite_polynomial_he i0e i1 i1e "
    "laguerre_polynomial_l legendre_polynomial_p log_ndtr modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 "
    "modified_bessel_k1 ndtri scaled_modified_bessel_k0 scaled_modified_bessel_k1 shifted_chebyshev_polynomial_t "
    "shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w spherical_bessel_j0 "
    "xlog1py zeta";
// clang-format on

void pointwise(B& b) { b.pointwise(); }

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

}  // namespace

void add_pointwise(Registry& rules) {
  const Define whole = [](B&) {};
  rules.insert({
      {ops::kCast, einsum("*->*", {{0}})},
      {ops::kLogSoftmax, pointwise},
      {ops::kLogSoftmaxBackward, pointwise},
      {ops::kFull, pointwise},
      {ops::kUniform, pointwise},
      {ops::kNormal, pointwise},
      {"aten::add.*", add_or_subtract},
      {"aten::sub.*", add_or_subtract},
      {"aten::mul.*", scale},
      {"aten::div.*", scale},
      {"aten::neg", einsum("*->*", {{0}})},

      // Made from nothing, and so cheaper to make on every rank than to move.
      {"aten::arange.*", whole},
      {"aten::linspace", whole},
      {"aten::eye.*", whole},
  });
  for (const auto& [prefix, list] : {std::pair("aten::", kPointwise), std::pair("aten::special_", kSpecial)}) {
    std::istringstream names(list);
    for (std::string name; names >> name;) rules[concat(prefix, name, ".*")] = pointwise;
  }
}

}  // namespace meshwright::rules
