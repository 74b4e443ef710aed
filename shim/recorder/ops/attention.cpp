// Attention stays one op, forward and backward, so that each worker can pick its own kernel for it.
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/attention.h"
#include "ops/sources.h"
#include "shim/recorder/device/generator.h"
#include "shim/recorder/device/math_settings.h"
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/device/storage.h"
#include "shim/recorder/ops/record_op.h"
#include "shim/recorder/ops/registration.h"

namespace meshwright {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;
using Optional = const std::optional<Tensor>&;

// The gradients of query, key and value, from ops that have derivatives of their own, for a second backward pass.
variable_list differentiable_backward(const variable_list& saved, c10::ArrayRef<c10::IValue> settings,
                                      const Tensor& gradient) {
  const double scale = settings[1].toDouble();
  const double dropout = settings[2].toDouble();
  TORCH_CHECK_NOT_IMPLEMENTED(
      dropout == 0 || !Recorder::get().has_gpus(),
      "On GPU workers scaled_dot_product_attention with dropout has no second derivative, as the fused kernel keeps "
      "its ",
      "draws to itself. Run the forward pass under `with torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`.");
  const at::ScalarType dtype = saved[0].scalar_type();
  // The heads that share a key get a dimension of their own.
  auto by_group = [&](const Tensor& heads) {
    return heads.to(at::toOpMathType(dtype)).unflatten(1, {saved[1].size(1), -1});
  };
  const Tensor query = by_group(saved[0]);
  const Tensor key = by_group(saved[1]);
  Tensor scores = query.matmul(key.mT()).mul(scale).flatten(1, 2);
  if (saved[3].defined()) scores = scores.add(saved[3]);
  if (settings[0].toBool()) {
    scores =
        scores.masked_fill(at::ones(scores.sizes().slice(2), scores.options().dtype(at::kBool)).triu(1), -INFINITY);
  }
  const Tensor weights = by_group(at::_safe_softmax(scores, -1));
  Tensor dropped = weights;
  if (dropout > 0) {  // The draws are those of the workers' kernel.
    const Tensor draws = record(find_op(ops::Draw::kUniform), {settings[3], scores.sizes(), at::kFloat});
    dropped = weights.mul(by_group(draws.ge(dropout))).mul(dropout < 1 ? 1 / (1 - dropout) : 0);
  }
  const Tensor terms = by_group(gradient).matmul(by_group(saved[2]).mT()).mul(dropped);
  const Tensor slopes = terms.sub(weights.mul(terms.sum(-1, true))).mul(scale);
  return {slopes.matmul(key).flatten(1, 2).to(dtype), slopes.mT().matmul(query).sum(2).to(dtype),
          dropped.mT().matmul(by_group(gradient)).sum(2).to(dtype), Tensor(), Tensor()};
}

class Attention : public torch::autograd::Function<Attention> {
 public:
  // `settings` are the op's arguments after the mask.
  static Tensor forward(AutogradContext* context, const Tensor& query, const Tensor& key, const Tensor& value,
                        Optional mask, const Stack& settings) {
    static const c10::OperatorHandle op = find_op(ops::Attention::kForward);
    Stack stack = {query, key, value, mask};
    stack.insert(stack.end(), settings.begin(), settings.end());
    op.callBoxed(stack);
    context->save_for_backward({query, key, value, mask.value_or(Tensor()), stack[0].toTensor(), stack[1].toTensor()});
    context->saved_data["settings"] = c10::ivalue::Tuple::create(settings);
    return stack[0].toTensor();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const c10::OperatorHandle op = find_op(ops::Attention::kBackward);
    const variable_list saved = context->get_saved_variables();
    const auto& settings = context->saved_data["settings"].toTupleRef().elements();
    if (at::GradMode::is_enabled()) return differentiable_backward(saved, settings.asArrayRef(), gradients[0]);
    Stack stack = {saved[0], saved[1], saved[2], saved[3].defined() ? c10::IValue(saved[3]) : c10::IValue()};
    stack.insert(stack.end(), settings.begin(), settings.end());
    stack.insert(stack.end(), {saved[4], saved[5], gradients[0]});
    op.callBoxed(stack);
    return {stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor(), Tensor(), Tensor()};
  }
};

bool fits_one_op(const Tensor& q, const Tensor& k, const Tensor& v, Optional mask, bool causal, bool grouped) {
  auto usable = [&](const Tensor& t) { return t.dim() == 4 && t.numel() > 0 && t.dtype() == q.dtype(); };
  if (!usable(q) || !usable(k) || !usable(v) || !q.is_floating_point()) return false;
  const bool heads_match = grouped ? q.size(1) % k.size(1) == 0 : q.size(1) == k.size(1);
  const bool shapes_match =
      heads_match && q.size(0) == k.size(0) && q.size(3) == k.size(3) && k.sizes().slice(0, 3) == v.sizes().slice(0, 3);
  if (!shapes_match || !mask) return shapes_match;
  return !causal && !mask->requires_grad() && mask->dtype() == q.dtype() &&
         at::is_expandable_to(mask->sizes(), {q.size(0), q.size(1), q.size(2), k.size(2)});
}

bool has_same_sizes(const Tensor& a, const Tensor& b) {
  return std::ranges::equal(a.sym_sizes(), b.sym_sizes(), [](const c10::SymInt& first, const c10::SymInt& second) {
    return TORCH_GUARD_OR_FALSE(first.sym_eq(second));
  });
}

// torch.func and forward-mode differentiation know nothing of the class Attention.
bool is_transformed(const Tensor& tensor) {
  return tensor.key_set().has_any(c10::functorch_transforms_ks) || tensor._fw_grad(0).defined();
}

Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, Optional given_mask, double dropout,
              bool causal, std::optional<double> scale, bool grouped) {
  TORCH_CHECK(dropout >= 0 && dropout <= 1, "dropout probability has to be between 0 and 1, but got ", dropout);
  // The tensors with which torch.compile traces have symbols for sizes, and nothing may be recorded or drawn for them.
  const bool traced = query.key_set().has(c10::DispatchKey::Python);
  const bool has_mask = given_mask && given_mask->defined();
  const bool transformed = is_transformed(query) || is_transformed(key) || is_transformed(value) ||
                           (has_mask && is_transformed(*given_mask));
  std::optional<Tensor> mask;
  if (has_mask)
    mask = traced || transformed || given_mask->requires_grad() ? *given_mask : without_repeats(*given_mask);
  if (mask && mask->scalar_type() == at::kBool) {
    mask = at::zeros_like(*mask, query.scalar_type()).masked_fill_(mask->logical_not(), -INFINITY);
  }
  if (traced || transformed || wants_plain_attention() || !fits_one_op(query, key, value, mask, causal, grouped)) {
    const Tensor result = std::get<0>(
        at::_scaled_dot_product_attention_math(query, key, value, mask, dropout, causal, std::nullopt, scale, grouped));
    // The one op's result has the strides of its query, on which a later view may count.
    return traced && has_same_sizes(result, query) ? at::empty_like(query).copy_(result) : result;
  }
  while (mask && mask->dim() < 4) mask = mask->unsqueeze(0);
  const Stack settings = {causal, scale.value_or(1 / std::sqrt(query.size(3))), dropout,
                          dropout > 0 ? next_random_key(std::nullopt) : 0};
  return Attention::apply(query, key, value, mask, settings);
}

std::tuple<Tensor, Tensor> describe_forward(const Tensor& query, const Tensor&, const Tensor& value, Optional, bool,
                                            double, double, const at::Scalar&) {
  const Tensor log_sum =
      at::empty(query.sizes().slice(0, 3), query.options().dtype(at::toOpMathType(query.scalar_type())));
  if (value.size(3) == query.size(3) && query.stride(3) == 1) return {at::empty_like(query), log_sum};
  return {at::empty({query.size(0), query.size(1), query.size(2), value.size(3)}, query.options()), log_sum};
}

std::tuple<Tensor, Tensor, Tensor> describe_backward(const Tensor& query, const Tensor& key, const Tensor& value,
                                                     Optional, bool, double, double, const at::Scalar&, const Tensor&,
                                                     const Tensor&, const Tensor&) {
  // Heads inside positions, as the CPU's and the GPUs' fused kernels leave them.
  auto like = [](const Tensor& tensor) {
    return at::empty(tensor.transpose(1, 2).sizes(), tensor.options()).transpose(1, 2);
  };
  return {like(query), like(key), like(value)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  const std::string arguments =
      "(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale, float dropout, Scalar seed";
  library.def(("attention" + arguments + ") -> (Tensor, Tensor)").c_str());
  library.def(("attention_backward" + arguments +
               ", Tensor output, Tensor log_sum, Tensor gradient) -> (Tensor, Tensor, Tensor)")
                  .c_str());
  library.impl("attention", torch::dispatch(c10::DispatchKey::Meta, describe_forward));
  library.impl("attention_backward", torch::dispatch(c10::DispatchKey::Meta, describe_backward));
  // Only the class Attention knows their derivatives.
  for (const char* name : {"attention", "attention_backward"}) {
    library.impl(name, torch::dispatch(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback()));
  }
}

void register_attention(torch::Library& kernels, torch::Library& autograd) {
  kernels.impl("scaled_dot_product_attention", attend);
  autograd.impl("scaled_dot_product_attention", attend);
}

}  // namespace meshwright
