// The common draws are built on two counter-based ops, which any layout can split. Every other random op runs whole on
// each rank from one shared seed, so it does not depend on the plan either.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/view_as_real.h>

#include <ATen/ops/nextafter.h>
#include <ATen/ops/scalar_tensor.h>
#include "ops/sources.h"
#include "shim/recorder/device/generator.h"
#include "shim/recorder/ops/record_op.h"
#include "shim/recorder/ops/registration.h"

namespace meshwright {
namespace {

using at::Tensor;
using Generator = std::optional<at::Generator>;

Tensor draw(const char* op, const Tensor& like, at::ScalarType dtype, const Generator& generator) {
  TORCH_CHECK_NOT_IMPLEMENTED(at::isFloatingType(dtype), "Random reals cannot be drawn into a tensor of type ", dtype);
  return record(find_op(op), {next_random_key(generator), like.sizes(), dtype});
}

// `ceiling` is for a result that rounding could take too far.
Tensor& fill_scaled(Tensor& self, const char* op, double scale, double shift, const Generator& generator,
                    std::optional<double> ceiling = {}) {
  const Tensor reals = self.is_complex() ? at::view_as_real(self) : self;
  const bool is_plain = scale == 1 && shift == 0;
  Tensor values = draw(op, reals, is_plain ? reals.scalar_type() : at::toOpMathType(reals.scalar_type()), generator);
  if (scale != 1) values.mul_(scale);
  if (shift != 0) values.add_(shift);
  if (ceiling && !is_plain) values.clamp_max_(*ceiling);
  reals.copy_(values);
  return self;
}

Tensor& uniform(Tensor& self, double from, double to, Generator generator) {
  TORCH_CHECK(from <= to, "uniform_ expects to return a [from, to) range, but found from=", from, " > to=", to);
  const at::ScalarType dtype = c10::toRealValueType(self.scalar_type());
  std::optional<double> ceiling;
  if (at::isFloatingType(dtype))
    ceiling = at::nextafter(at::scalar_tensor(to, dtype), at::scalar_tensor(from, dtype)).item<double>();
  return fill_scaled(self, ops::Draw::kUniform, to - from, from, generator, ceiling);
}

Tensor& normal(Tensor& self, double mean, double deviation, Generator generator) {
  TORCH_CHECK(deviation >= 0, "normal expects std >= 0.0, but found std ", deviation);
  return fill_scaled(self, ops::Draw::kNormal, self.is_complex() ? deviation / std::sqrt(2) : deviation, mean,
                     generator);
}

Tensor normal_about(const Tensor& means, double deviation, Generator generator) {
  return at::empty_like(means).normal_(0, deviation, std::move(generator)).add_(means);
}

// The workers check, so that no read cuts the step.
const Tensor& checked(const Tensor& deviations) {
  at::_assert_async(deviations.ge(0).all(), "normal expects all elements of std >= 0.0");
  return deviations;
}

Tensor normal_spread(double mean, const Tensor& deviations, Generator generator) {
  return at::empty_like(deviations).normal_(0, 1, std::move(generator)).mul_(checked(deviations)).add_(mean);
}

Tensor normal_each(const Tensor& means, const Tensor& deviations, Generator generator) {
  const Tensor draws = at::empty(at::infer_size(means.sizes(), deviations.sizes()), means.options());
  return draws.normal_(0, 1, std::move(generator)).mul_(checked(deviations)).add_(means);
}

Tensor& bernoulli(Tensor& self, double chance, Generator generator) {
  TORCH_CHECK(chance >= 0 && chance <= 1, "bernoulli_ expects p to be in [0, 1], but got p=", chance);
  return self.copy_(draw(ops::Draw::kUniform, self, at::kFloat, generator).lt(chance));
}

Tensor& bernoulli_from(Tensor& self, const Tensor& chances, Generator generator) {
  return self.copy_(draw(ops::Draw::kUniform, self, at::kFloat, generator).lt(chances));
}

// No draw is zero, as callers take its logarithm.
Tensor& exponential(Tensor& self, double rate, Generator generator) {
  TORCH_CHECK(rate > 0, "exponential_ expects lambda > 0.0, but found lambda=", rate);
  TORCH_CHECK(self.is_floating_point(), "Exponential distribution is a continuous probability distribution.");
  const bool is_double = self.scalar_type() == at::kDouble;
  const Tensor fractions = draw(ops::Draw::kUniform, self, is_double ? at::kDouble : at::kFloat, generator);
  return self.copy_(fractions.clamp_min_(is_double ? 0x1p-54 : 0x1p-24).neg_().log1p_().div_(-rate));
}

std::tuple<Tensor, Tensor> dropout(const Tensor& input, double chance, std::optional<bool> train) {
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, at::kBool)};
  const Tensor kept = draw(ops::Draw::kUniform, input, at::kFloat, std::nullopt).ge(chance);
  return {input.mul(kept).mul_(chance < 1 ? 1 / (1 - chance) : 0), kept};
}

}  // namespace

void register_random_ops(torch::Library& kernels) {
  kernels.impl("uniform_", uniform);
  kernels.impl("normal_", normal);
  kernels.impl("normal.Tensor_float", normal_about);
  kernels.impl("normal.float_Tensor", normal_spread);
  kernels.impl("normal.Tensor_Tensor", normal_each);
  kernels.impl("bernoulli_.float", bernoulli);
  kernels.impl("bernoulli_.Tensor", bernoulli_from);
  kernels.impl("exponential_", exponential);
  kernels.impl("native_dropout", dropout);
}

}  // namespace meshwright
