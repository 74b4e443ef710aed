#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "ir/strides.h"
#include "kernels/common/allocator.h"
#include "kernels/common/attention.h"
#include "kernels/cpu/banded_attention.h"
#include "kernels/cpu/onednn.h"
#include "kernels/cpu/pairs.h"
#include "kernels/cpu/target.h"

namespace meshwright {
namespace {

// The flash kernel reads rows through raw pointers.
at::Tensor with_dense_rows(const at::Tensor& tensor) {
  const bool usable = tensor.stride(3) == 1 && tensor.stride(2) >= tensor.size(3);
  const Steering into_scratch;
  return usable ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// With more keys, a band of scores no longer stays in the cache.
constexpr int64_t kLongestBand = 2048;

BandedAttention::Heads heads_of(const at::Tensor& tensor) {
  BandedAttention::Heads heads{.data = tensor.data_ptr(), .is_narrow = tensor.scalar_type() == at::kBFloat16};
  std::ranges::copy(tensor.strides(), heads.strides.begin());
  return heads;
}

// What it repeats is not written out.
at::Tensor widened_mask(at::Tensor mask) {
  for (int64_t dim = 0; dim < mask.dim(); ++dim) mask = mask.stride(dim) == 0 ? mask.narrow(dim, 0, 1) : mask;
  return mask.to(at::kFloat);
}

Shape result_shape(const KernelSpec& spec, size_t index) {
  Shape shape = spec.input_shape(kQuery);
  shape.pop_back();
  if (index == 0) shape.push_back(spec.input_shape(kValue)[3]);
  return shape;
}

// Processors with AMX multiply pairs in vectors no faster than floats.
bool gains_by_pairs(const BandedAttention& work, const Tensors& results) {
  // Fewer do not repay the turning of the keys.
  constexpr int64_t kFewestQueries = 8;
  auto has_dense_rows = [](const at::Tensor& result) { return result.dim() < 4 || result.stride(3) == 1; };
  return work.query.is_narrow && work.key.is_narrow && work.value.is_narrow &&
         (work.gradient.data == nullptr || work.gradient.is_narrow) && std::ranges::all_of(results, has_dense_rows) &&
         work.key_width % pairs::kColumns == 0 && work.value_width % pairs::kColumns == 0 &&
         work.queries >= kFewestQueries && pairs::are_native() && !onednn::has_amx();
}

Kernel banded_kernel(const KernelSpec& spec) {
  const ops::Attention view{{spec.op}};
  std::vector<std::pair<Array, at::ScalarType>> made;
  for (size_t index = 0; index < spec.op.outputs.size(); ++index) {
    const bool wanted = spec.op.outputs[index] != kNoValue;
    Shape shape = wanted ? spec.output_shape(index) : spec.input_shape(index);
    if (!wanted && !view.is_backward()) shape = result_shape(spec, index);
    const Ints strides = dense_strides(shape, wanted ? spec.output(index).strides : Ints());
    const bool may_be_narrow = wanted && shape.size() == 4 && strides.back() == 1;
    made.emplace_back(Array{shape, strides}, may_be_narrow ? spec.output_dtype(index) : at::kFloat);
  }
  return [view, made, noise = view.dropout() > 0 ? std::optional(dropout_noise(spec)) : std::nullopt](Tensors& in,
                                                                                                      Scalars scalars) {
    Tensors results;
    for (const auto& [array, dtype] : made) results.push_back(at::empty_strided(array.shape, array.strides, dtype));
    const Steering into_scratch;
    if (in[kMask].defined()) in[kMask] = widened_mask(in[kMask]);
    for (at::Tensor& operand : in) {
      if (operand.defined() && operand.scalar_type() == at::kBFloat16) operand = with_dense_rows(operand);
    }
    const bool backward = view.is_backward();
    const at::Tensor& query = in[kQuery];
    const int64_t keys = in[kKey].size(2);
    BandedAttention work{query.size(0),      query.size(1), in[kKey].size(1),
                         query.size(2),      keys,          query.size(3),
                         in[kValue].size(3), view.causal(), static_cast<float>(view.scale()),
                         view.dropout()};
    if (noise) {
      work.noise = &noise->elements;
      work.noise_key = scalar_of(view.random_key(), scalars).toLong();
    }
    work.query = heads_of(query);
    work.key = heads_of(in[kKey]);
    work.value = heads_of(in[kValue]);
    if (in[kMask].defined()) work.mask = heads_of(in[kMask].expand({work.batch, work.heads, work.queries, keys}));
    work.output = heads_of(backward ? in[kOutput] : results[0]);
    work.log_sum = heads_of(backward ? in[kLogSumExp] : results[1]);
    if (backward) {
      work.gradient = heads_of(in[kGradient]);
      std::ranges::transform(results, work.slopes.begin(), heads_of);
    }
    work.multiplies_pairs = gains_by_pairs(work, results);
    const at::Tensor scratch = at::empty(work.scratch_floats(), at::kFloat);
    work.run(scratch.mutable_data_ptr<float>());
    return results;
  };
}

Kernel flash_kernel(const KernelSpec& spec) {
  return [view = ops::Attention{{spec.op}}](Tensors& in, Scalars) -> Tensors {
    const auto mask = in[kMask].defined() ? std::optional(row_major(in[kMask])) : std::nullopt;
    auto dense = [&](AttentionInput which) { return with_dense_rows(in[which]); };
    if (!view.is_backward()) {
      const auto [output, log_sum] = at::_scaled_dot_product_flash_attention_for_cpu(
          dense(kQuery), dense(kKey), dense(kValue), 0, view.causal(), mask, view.scale());
      return {output, log_sum};
    }
    const auto [query, key, value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        dense(kGradient), dense(kQuery), dense(kKey), dense(kValue), dense(kOutput), in[kLogSumExp], 0, view.causal(),
        mask, view.scale());
    return {query, key, value};
  };
}

// In single precision it goes band by band, and so it does in bf16 unless the flash kernel can use AMX. Otherwise
// PyTorch's flash kernel serves, which refuses dropout, and values of another width than the keys.
Kernel cpu_attention_kernel(const KernelSpec& spec) {
  if (has_some_positions(spec))
    return ops::Attention{{spec.op}}.dropout() > 0 ? written_out_attention(spec)
                                                   : attention_by_position(spec, cpu_attention_kernel);
  const bool flashes =
      ops::Attention{{spec.op}}.dropout() == 0 && spec.input_shape(kKey)[3] == spec.input_shape(kValue)[3];
  auto usable = [&](BufferId id) {
    if (id == kNoValue) return true;
    const TensorType& type = spec.buffers[id].type;
    return type.elements() > 0 &&
           (type.dtype == DType::kFloat32 || (type.dtype == DType::kBFloat16 && !(flashes && onednn::has_amx())));
  };
  if (spec.target.can.tuned && std::ranges::all_of(spec.op.inputs, usable) &&
      (!flashes || spec.input_shape(kKey)[2] <= kLongestBand))
    return banded_kernel(spec);
  return flashes ? flash_kernel(spec) : written_out_attention(spec);
}

}  // namespace

void add_cpu_attention_kernels(KernelTable& table) {
  table[ops::Attention::kForward] = table[ops::Attention::kBackward] = cpu_attention_kernel;
}

}  // namespace meshwright
