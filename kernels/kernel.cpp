#include "kernels/kernel.h"

#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>

#include <ATen/ops/full.h>
#include "ir/factorisations.h"
#include "ir/ops.h"
#include "ir/overloaded.h"
#include "kernels/allocator.h"
#include "kernels/cpu/one_thread.h"
#include "kernels/determinism.h"
#include "kernels/families.h"

namespace meshwright {
namespace {

// An op that makes reals from integers, or from nothing, computes in the default type, which the script may have set.
Kernel with_default_dtype(const KernelSpec& spec, Kernel kernel) {
  auto is_real = [&](BufferId id) { return id != kNoValue && is_floating(spec.buffers[id].type.dtype); };
  if (spec.op.outputs.empty() || !is_real(spec.op.outputs[0]) || std::ranges::any_of(spec.op.inputs, is_real)) {
    return kernel;
  }
  return [kernel = std::move(kernel), dtype = spec.output_dtype()](Tensors& inputs, Scalars scalars) {
    const auto restore = c10::make_scope_exit([usual = c10::get_default_dtype()] { c10::set_default_dtype(usual); });
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(dtype));
    return kernel(inputs, scalars);
  };
}

// As may_refuse_matrix explains.
Kernel giving_nan_for_refusal(const KernelSpec& spec, Kernel kernel) {
  return [spec, kernel = std::move(kernel)](Tensors& inputs, Scalars scalars) {
    try {
      return kernel(inputs, scalars);
    } catch (const c10::Error&) {
      Tensors results;
      for (size_t index = 0; index < spec.op.outputs.size(); ++index)
        results.push_back(at::full(spec.output_shape(index), NAN, spec.target.options(spec.output_dtype(index))));
      return results;
    }
  };
}

struct Maker {
  Kernel (*make)(const KernelSpec&);
  bool finds_its_place = false;  // Its kernel knows which elements of the whole it holds.
  Kernel (*make_for_gpu)(const KernelSpec&) = make;
};

const Maker* find_maker(const Op& op) {
  static const std::map<std::string, Maker> makers = {
      {ops::kFused, {fused_kernel, false, gpu_fused_kernel}},
      {ops::kFusedSums, {fused_sums_kernel, false, gpu_fused_kernel}},
      {ops::kProbe, {probe_kernel}},
      {ops::kUniform, {random_kernel, true}},
      {ops::kNormal, {random_kernel, true}},
      {ops::kAttention, {attention_kernel, true, gpu_attention_kernel}},
      {ops::kAttentionBackward, {attention_kernel, true, gpu_attention_kernel}},
      {ops::kEnterTurn, {enter_turn_kernel, true}},
      {ops::kLeaveTurn, {leave_turn_kernel, true}},
      {ops::kSumExp, {softmax_kernel, false, gpu_softmax_kernel}},
      {ops::kLogSoftmax, {softmax_kernel, false, gpu_softmax_kernel}},
      {ops::kLogSoftmaxBackward, {softmax_kernel, false, gpu_softmax_kernel}},
      {"aten::embedding", {embedding_kernel, true}},
      {"aten::embedding_dense_backward", {embedding_backward_kernel, true}},
      {"aten::nll_loss_forward", {nll_loss_kernel, true}},
      {"aten::nll_loss_backward", {nll_loss_kernel, true}},
      {"aten::mm", {matmul_kernel, false, nullptr}},
      {"aten::addmm", {matmul_kernel, false, nullptr}},
      {"aten::bmm", {matmul_kernel, false, nullptr}},
      {"aten::convolution", {convolution_kernel, false, aten_convolution_kernel}},
      {ops::kConvolutionInputGrad, {convolution_kernel, false, aten_convolution_kernel}},
      {ops::kConvolutionWeightGrad, {convolution_kernel, false, aten_convolution_kernel}},
  };
  const auto found = makers.find(op.name);
  return found == makers.end() ? nullptr : &found->second;
}

bool is_tiny(const KernelSpec& spec) {
  constexpr int64_t kMostElements = 1 << 13;
  int64_t elements = 0;
  for (const auto* operands : {&spec.op.inputs, &spec.op.outputs}) {
    for (const BufferId id : *operands)
      elements += id == kNoValue ? 0 : product(spec.buffers[id].local_shape(spec.seat));
  }
  return elements <= kMostElements;
}

Kernel kernel_of_family(const KernelSpec& spec) {
  if (const Maker* maker = find_maker(spec.op)) {
    if (const auto make = spec.target.gpu == nullptr ? maker->make : maker->make_for_gpu) return make(spec);
  }
  if (Kernel kernel = layout_kernel(spec)) return kernel;
  if (may_refuse_matrix(spec.op)) return giving_nan_for_refusal(spec, aten_kernel(spec.op, spec.target));
  return with_default_dtype(spec, aten_kernel(spec.op, spec.target));
}

}  // namespace

// Some of ATen's ops wake all threads for any size. Those then spin for milliseconds, on cores that the script needs.
Kernel make_kernel(const KernelSpec& spec) {
  Kernel kernel = kernel_of_family(spec);
  if (spec.target.gpu != nullptr) return is_repeated(spec) ? reproducibly(spec, std::move(kernel)) : kernel;
  if (!spec.op.name.starts_with("aten::") || !is_tiny(spec)) return kernel;
  return [kernel = std::move(kernel)](Tensors& inputs, Scalars scalars) {
    const OneThread alone;
    return kernel(inputs, scalars);
  };
}

bool fills_results(const Op& op) { return op.name == ops::kFused || op.name == ops::kFusedSums; }

bool depends_on_turn(const Op& op) {
  const Maker* maker = find_maker(op);
  return maker != nullptr && maker->finds_its_place;
}

at::Scalar scalar_of(const Arg& arg, Scalars scalars) {
  const Overloaded convert{
      [](bool flag) { return at::Scalar(flag); },
      [](int64_t whole) { return at::Scalar(whole); },
      [](double real) { return at::Scalar(real); },
      [](std::complex<double> number) { return at::Scalar(c10::complex<double>(number)); },
      [](const auto&) -> at::Scalar { fail("an argument is not a number"); },
  };
  const auto* input = std::get_if<ScalarInput>(&arg);
  return input == nullptr ? std::visit(convert, arg) : std::visit(convert, scalars[input->slot]);
}

at::Tensor row_major(const at::Tensor& tensor) {
  const Steering into_scratch;
  return tensor.contiguous();
}

at::Tensor writable(at::Tensor&& tensor) {
  const bool sole = tensor.use_count() == 1 && tensor.storage().unique() && tensor.is_non_overlapping_and_dense();
  return sole ? std::move(tensor) : tensor.clone();
}

}  // namespace meshwright
