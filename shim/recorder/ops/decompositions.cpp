// Ops that cannot go on the tape as they are: their schema hides a write, they have no CPU kernel, or they have a
// common case that splits better as another op.
#include <ATen/OpMathType.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/var_mean.h>

#include <ATen/ops/pixel_shuffle_native.h>
#include <ATen/ops/pixel_unshuffle_native.h>
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/ops/record_op.h"
#include "shim/recorder/ops/registration.h"

namespace meshwright {
namespace {

using at::Tensor;
using Optional = const std::optional<Tensor>&;
using Three = std::tuple<Tensor, Tensor, Tensor>;

bool given(Optional tensor) { return tensor && tensor->defined(); }

// Batch norm works along dimension 1, in at least single precision.
class Channels {
 public:
  explicit Channels(const Tensor& input) : shape_(input.dim(), 1), dtype_(at::toOpMathType(input.scalar_type())) {
    shape_.at(1) = input.size(1);
    for (int64_t dim = 0; dim < input.dim(); ++dim) {
      if (dim == 1) continue;
      others.push_back(dim);
      count *= static_cast<double>(input.size(dim));
    }
  }

  Tensor widen(const Tensor& tensor) const { return tensor.to(dtype_); }
  Tensor spread(const Tensor& per_channel) const { return widen(per_channel).reshape(shape_); }

  std::vector<int64_t> others;
  double count = 1;

 private:
  std::vector<int64_t> shape_;
  at::ScalarType dtype_;
};

// The statistics are plain sums over the batch, so they cover all of it under any split.
Three batch_norm(const Tensor& input, Optional weight, Optional bias, Optional running_mean, Optional running_var,
                 bool training, double momentum, double epsilon) {
  const Channels channels(input);
  const Tensor x = channels.widen(input);
  const auto [variance, mean] = training ? at::var_mean(x, channels.others, /*unbiased=*/false)
                                         : std::tuple(channels.widen(running_var.value()), running_mean.value());
  if (training && given(running_mean)) running_mean->mul_(1 - momentum).add_(mean, momentum);
  if (training && given(running_var)) {
    running_var->mul_(1 - momentum).add_(variance, momentum * channels.count / (channels.count - 1));
  }
  const Tensor inverse_deviation = variance.add(epsilon).rsqrt_();
  Tensor output = x.sub(channels.spread(mean));
  output.mul_(channels.spread(given(weight) ? inverse_deviation.mul(*weight) : inverse_deviation));
  if (given(bias)) output.add_(channels.spread(*bias));
  // The CPU saves its statistics in the type of the layer's own tensors.
  const Tensor& typical = Recorder::get().has_gpus() ? x
                          : given(weight)            ? *weight
                          : given(running_mean)      ? *running_mean
                                                     : input;
  auto saved = [&](const Tensor& each) {
    return training ? each.to(typical.dtype()) : at::empty({0}, typical.options());
  };
  return {output.to(input.scalar_type()), saved(mean), saved(inverse_deviation)};
}

// The spellings that torch.compile traces.
Three batch_norm_with_buffers(const Tensor& input, Optional weight, Optional bias, Tensor& running_mean,
                              Tensor& running_var, bool training, double momentum, double epsilon) {
  return batch_norm(input, weight, bias, running_mean, running_var, training, momentum, epsilon);
}

Three batch_norm_without_buffers(const Tensor& input, Optional weight, Optional bias, bool training, double momentum,
                                 double epsilon) {
  return batch_norm(input, weight, bias, std::nullopt, std::nullopt, training, momentum, epsilon);
}

Three batch_norm_backward(const Tensor& gradient, const Tensor& input, Optional weight, Optional running_mean,
                          Optional running_var, Optional saved_mean, Optional saved_inverse, bool training,
                          double epsilon, std::array<bool, 3> wanted) {
  const Channels channels(input);
  const Tensor dy = channels.widen(gradient);
  const Tensor inverse =
      training ? channels.widen(saved_inverse.value()) : channels.widen(running_var.value()).add(epsilon).rsqrt_();
  const Tensor mean = channels.spread((training ? saved_mean : running_mean).value());
  // Each of the two passes works it out, which costs less than storing it.
  auto centred = [&] { return channels.widen(input).sub(mean); };
  const Tensor dbias = dy.sum(channels.others);
  const Tensor dweight = dy.mul(centred()).sum(channels.others).mul_(inverse);

  Tensor dx = dy.clone();
  if (training) {
    dx.sub_(channels.spread(dbias), 1 / channels.count);
    dx.addcmul_(centred(), channels.spread(dweight.mul(inverse)), -1 / channels.count);
  }
  dx.mul_(channels.spread(given(weight) ? inverse.mul(*weight) : inverse));
  const at::ScalarType parameter_type = given(weight) ? weight->scalar_type() : input.scalar_type();
  return {wanted[0] ? dx.to(input.scalar_type()) : Tensor(), wanted[1] ? dweight.to(parameter_type) : Tensor(),
          wanted[2] ? dbias.to(parameter_type) : Tensor()};
}

// The Meta kernels mistake `dtype` for `beta`.
template <Tensor (*multiply)(const Tensor&, const Tensor&, at::ScalarType)>
Tensor add_product(const Tensor& self, const Tensor& a, const Tensor& b, at::ScalarType dtype, const at::Scalar& beta,
                   const at::Scalar& alpha) {
  Tensor product = multiply(a, b, dtype).mul_(alpha);
  return beta.equal(0) ? product : product.add_(self, beta);
}

template <Tensor (*multiply)(const Tensor&, const Tensor&, at::ScalarType)>
Tensor& add_product_into(const Tensor& self, const Tensor& a, const Tensor& b, at::ScalarType dtype,
                         const at::Scalar& beta, const at::Scalar& alpha, Tensor& out) {
  const Tensor sum = add_product<multiply>(self, a, b, dtype, beta, alpha);
  at::native::resize_output(out, sum.sizes());
  return out.copy_(sum);
}

// GradScaler's op takes every gradient at once, and whole would gather them all on every rank.
void check_and_unscale(at::TensorList gradients, Tensor& found_infinite, const Tensor& inverse_scale) {
  for (const Tensor& gradient : gradients) {
    found_infinite.masked_fill_(gradient.isfinite().all().logical_not(), 1);
    gradient.mul_(inverse_scale.reshape({}));
  }
}

Tensor& update_scale(Tensor& scale, Tensor& good_steps, const Tensor& found_infinite, double growth, double backoff,
                     int64_t interval) {
  const Tensor failed = found_infinite.ne(0).reshape({});
  good_steps.add_(1).masked_fill_(failed, 0);
  const Tensor due = good_steps.eq(interval).reshape({});
  good_steps.masked_fill_(due, 0);
  const Tensor grown = scale.mul(growth);
  return scale.copy_(scale.mul(backoff).where(failed, grown.where(due.logical_and(grown.isfinite()), scale)));
}

// A GPU counts integers too, as the routers of mixtures of experts ask it to.
Tensor histogram(const Tensor& self, int64_t bins, const at::Scalar& low, const at::Scalar& high) {
  static const c10::OperatorHandle op = find_op("aten::histc");
  const Tensor reals = self.is_floating_point() ? self : self.to(at::kDouble);
  return record(op, {reals, bins, low.toDouble(), high.toDouble()}).to(self.scalar_type());
}

// The older spellings of a norm all end here.
Tensor& norm_into(const Tensor& self, const std::optional<at::Scalar>& order, at::IntArrayRef dims, bool keep,
                  at::ScalarType dtype, Tensor& out) {
  const Tensor wide = self.is_complex() ? self : self.to(dtype);
  const Tensor norm = at::linalg_vector_norm(wide, order.value_or(2), dims, keep);
  at::native::resize_output(out, norm.sizes());
  return out.copy_(norm);
}

Tensor& norm_of_same_type(const Tensor& self, const std::optional<at::Scalar>& order, at::IntArrayRef dims, bool keep,
                          Tensor& out) {
  return norm_into(self, order, dims, keep, self.scalar_type(), out);
}

// The CPU's kernels keep images channels-last.
template <Tensor (*kByViews)(const Tensor&, int64_t)>
Tensor shuffle_pixels(const Tensor& self, int64_t factor) {
  const Tensor result = kByViews(self, factor);
  return Recorder::get().has_gpus() ? result : result.contiguous(self.suggest_memory_format());
}

// The second result is the CPU's workspace for the gradient, which is empty on a GPU.
std::tuple<Tensor, Tensor> log_sigmoid_of(const Tensor& self) {
  TORCH_CHECK(self.is_floating_point(), "log_sigmoid is not implemented for ", self.scalar_type());
  const Tensor x = self.to(at::toOpMathType(self.scalar_type()));
  const Tensor result = x.clamp_max(0).sub(x.abs().neg().exp().log1p()).to(self.scalar_type());
  return {Recorder::get().has_gpus() ? result : result.contiguous(), at::empty({0}, self.options())};
}

std::tuple<Tensor&, Tensor&> log_sigmoid_into(const Tensor& self, Tensor& out, Tensor& workspace) {
  at::native::resize_output(out, self.sizes());
  return {out.copy_(std::get<0>(log_sigmoid_of(self))), workspace};
}

Tensor log_sigmoid_gradient(const Tensor& gradient, const Tensor& self, const Tensor& /*workspace*/) {
  return gradient.mul(self.to(at::toOpMathType(self.scalar_type())).neg().sigmoid()).to(self.scalar_type());
}

Tensor trace(const Tensor& self) {
  TORCH_CHECK(self.dim() == 2, "trace: expected a matrix, but got tensor with dim ", self.dim());
  return self.diagonal().sum();
}

// The kernels for determinants factor the transpose of a real matrix that is contiguous, as it always is on a worker.
// Their derivatives go by the strides that the script saw, and for any others expect the matrix's own factors.
void determinant(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor matrices = stack->back().toTensor();
  const bool square = matrices.dim() >= 2 && matrices.size(-1) == matrices.size(-2);
  if (square && !matrices.is_contiguous() && !matrices.is_complex()) stack->back() = matrices.mT();
  record_op(op, stack);
}

using Indices = c10::List<std::optional<Tensor>>;

// For `x[mask] = number`, the mask in a shape that broadcasts to x.
std::optional<Tensor> sole_mask(const Tensor& self, const Indices& indices) {
  if (indices.empty()) return std::nullopt;
  const auto skipped = static_cast<int64_t>(indices.size() - 1);
  for (int64_t dim = 0; dim < skipped; ++dim) {
    if (given(indices.get(dim))) return std::nullopt;
  }
  const std::optional<Tensor> mask = indices.get(skipped);
  if (!given(mask) || mask->scalar_type() != at::kBool || skipped + mask->dim() > self.dim()) return std::nullopt;
  TORCH_CHECK_INDEX(self.sizes().slice(skipped, mask->dim()) == mask->sizes(), "The shape of the mask ", mask->sizes(),
                    " does not match the shape of the indexed tensor ", self.sizes());
  std::vector<int64_t> shape = mask->sizes().vec();
  shape.resize(self.dim() - skipped, 1);
  return mask->to(self.device()).reshape(shape);
}

Tensor& index_put(Tensor& self, const Indices& indices, const Tensor& values, bool accumulate, bool) {
  if (const auto mask = !accumulate && values.numel() == 1 ? sole_mask(self, indices) : std::nullopt) {
    return self.masked_fill_(*mask, values.reshape({}));
  }
  static const c10::OperatorHandle op = find_op("aten::index_put_");
  record(op, {self, indices, values, accumulate});
  return self;
}

}  // namespace

void register_decompositions(torch::Library& kernels) {
  kernels.impl("native_batch_norm", batch_norm);
  kernels.impl("_native_batch_norm_legit", batch_norm_with_buffers);
  kernels.impl("_native_batch_norm_legit.no_stats", batch_norm_without_buffers);
  kernels.impl("native_batch_norm_backward", batch_norm_backward);
  kernels.impl("norm.out", norm_of_same_type);
  kernels.impl("norm.dtype_out", norm_into);
  kernels.impl("pixel_shuffle", shuffle_pixels<at::native::math_pixel_shuffle>);
  kernels.impl("pixel_unshuffle", shuffle_pixels<at::native::math_pixel_unshuffle>);
  kernels.impl("log_sigmoid_forward", log_sigmoid_of);
  kernels.impl("log_sigmoid_forward.output", log_sigmoid_into);
  kernels.impl("log_sigmoid_backward", log_sigmoid_gradient);
  kernels.impl("trace", trace);
  for (const char* name : {"_linalg_det", "_linalg_slogdet"}) {
    kernels.impl(name, torch::CppFunction::makeFromBoxedFunction<determinant>());
  }
  kernels.impl("addmm.dtype", add_product<at::mm>);
  kernels.impl("baddbmm.dtype", add_product<at::bmm>);
  kernels.impl("addmm.dtype_out", add_product_into<at::mm>);
  kernels.impl("baddbmm.dtype_out", add_product_into<at::bmm>);
  kernels.impl("histc", histogram);
  kernels.impl("_index_put_impl_", index_put);
  kernels.impl("_amp_foreach_non_finite_check_and_unscale_", check_and_unscale);
  kernels.impl("_amp_update_scale_", update_scale);
}

}  // namespace meshwright
