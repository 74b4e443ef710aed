// Attention stays one op, forward and backward, so that each worker can pick its own kernel for it.
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ir/ops.h"
#include "shim/recorder/generator.h"
#include "shim/recorder/record_op.h"
#include "shim/recorder/registration.h"
#include "shim/recorder/storage.h"

namespace meshwright {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;
using Optional = const std::optional<Tensor>&;

class Attention : public torch::autograd::Function<Attention> {
 public:
  // `settings` are the op's arguments after the mask.
  static Tensor forward(AutogradContext* context, const Tensor& query, const Tensor& key, const Tensor& value,
                        Optional mask, const Stack& settings) {
    static const c10::OperatorHandle op = find_op(ops::kAttention);
    Stack stack = {query, key, value, mask};
    stack.insert(stack.end(), settings.begin(), settings.end());
    op.callBoxed(stack);
    context->save_for_backward({query, key, value, mask.value_or(Tensor()), stack[0].toTensor(), stack[1].toTensor()});
    context->saved_data["settings"] = c10::ivalue::Tuple::create(settings);
    return stack[0].toTensor();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const c10::OperatorHandle op = find_op(ops::kAttentionBackward);
    const variable_list saved = context->get_saved_variables();
    const auto& settings = context->saved_data["settings"].toTupleRef().elements();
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

Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, Optional given_mask, double dropout,
              bool causal, std::optional<double> scale, bool grouped) {
  TORCH_CHECK(dropout >= 0 && dropout <= 1, "dropout probability has to be between 0 and 1, but got ", dropout);
  std::optional<Tensor> mask;
  if (given_mask && given_mask->defined())
    mask = given_mask->requires_grad() ? *given_mask : without_repeats(*given_mask);
  if (mask && mask->scalar_type() == at::kBool) {
    mask = at::zeros_like(*mask, query.scalar_type()).masked_fill_(mask->logical_not(), -INFINITY);
  }
  if (!fits_one_op(query, key, value, mask, causal, grouped)) {
    return std::get<0>(
        at::_scaled_dot_product_attention_math(query, key, value, mask, dropout, causal, std::nullopt, scale, grouped));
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
  if (value.size(3) == query.size(3)) return {at::empty_like(query), log_sum};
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
  // A second derivative is refused, as it is by PyTorch's own fused kernels.
  for (const char* name : {"attention", "attention_backward"}) {
    library.impl(name, torch::dispatch(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback()));
  }
}

void register_attention(torch::Library& kernels, torch::Library& autograd) {
  kernels.impl("scaled_dot_product_attention", attend);
  autograd.impl("scaled_dot_product_attention", attend);
}

}  // namespace meshwright
