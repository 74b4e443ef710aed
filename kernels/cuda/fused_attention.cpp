#include "kernels/cuda/fused_attention.h"

#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_strided.h>
#include "ir/strides.h"
#include "kernels/common/allocator.h"
#include "kernels/common/attention.h"
#include "kernels/cuda/launching.h"

namespace meshwright {
namespace {

constexpr int kAmpere = 80;
constexpr int kHopper = 90;
constexpr int64_t kMostBlocks = 65535;  // In the grid's dimensions for the batch and the heads.
// Of the generator's offset: FlashAttention takes so much for each head, and it can be set in steps of so much.
constexpr int64_t kFlashDraws = 32;
constexpr int64_t kOffsetStep = 4;
// The memory-efficient kernel's log-sums come in blocks of so many rows.
constexpr int64_t kLogSumBlock = 32;

// The kernels load whole vectors.
at::Tensor with_aligned_rows(const at::Tensor& tensor, bool may_repeat = false) {
  const int64_t lanes = kVectorBytes / tensor.element_size();
  auto aligned = [&](int64_t stride) { return stride % lanes == 0 && (stride > 0 || may_repeat); };
  const bool usable = tensor.stride(3) == 1 && word_of(tensor) % kVectorBytes == 0 &&
                      std::ranges::all_of(tensor.strides().slice(0, 3), aligned);
  if (usable) return tensor;
  Shape padded = tensor.sizes().vec();
  padded[3] = parts_of(padded[3], lanes) * lanes;
  return at::empty(padded, tensor.options()).narrow(3, 0, tensor.size(3)).copy_(tensor);
}

// ATen may key its cache of cuDNN's graphs by the strides of the query, and not by those of the output or its gradient.
at::Tensor lying_like(const at::Tensor& tensor, const at::Tensor& query) {
  const Ints strides = at::infer_dense_strides(tensor.sizes(), query.strides());
  if (same_strides(tensor.sizes().vec(), tensor.strides().vec(), strides)) return tensor;
  const Steering into_scratch;
  return at::empty_strided(tensor.sizes(), strides, tensor.options()).copy_(tensor);
}

}  // namespace

std::optional<FusedAttention> FusedAttention::choose(Gpu& gpu, const KernelSpec& spec) {
  const TensorType& query = spec.input(kQuery).type;
  const int64_t keys = spec.input(kKey).type.shape[2];
  const int64_t width = query.shape[3];
  const int64_t value_width = spec.input(kValue).type.shape[3];
  const int64_t lanes = kVectorBytes / item_size(query.dtype);
  const int capability = gpu.capability();
  const ops::Attention view{{spec.op}};
  FusedAttention fused(gpu, Kind::kEfficient, view.causal(), view.scale(), view.dropout());
  if (query.dtype == DType::kFloat64 || (query.dtype == DType::kBFloat16 && capability < kAmpere)) return std::nullopt;
  if (width % lanes != 0 || value_width % lanes != 0 || std::max(query.shape[0], query.shape[1]) > kMostBlocks)
    return std::nullopt;

  // FlashAttention puts a causal mask in the other corner, and needs more shared memory for wide heads than most have.
  const int64_t widest = capability == kAmpere || capability == kHopper ? 256 : 128;
  if (item_size(query.dtype) == 2 && capability >= kAmpere && spec.op.inputs[kMask] == kNoValue &&
      width == value_width && width <= widest && (!fused.causal_ || query.shape[2] == keys)) {
    fused.kind_ = Kind::kFlash;
  }
  if (fused.dropout_ == 0) return fused;
  if (!spec.target.can.tuned || fused.dropout_ == 1) return std::nullopt;
  if (fused.kind_ == Kind::kEfficient && query.shape[2] * keys % kOffsetStep != 0) return std::nullopt;
  return draws_by_head(gpu, fused.kind_) ? std::optional(fused) : std::nullopt;
}

// PyTorch does not promise where a head's draws lie, so that is tried out once. With even weights and the identity for
// values and gradient, the result shows what was dropped, and so does the values' gradient.
bool FusedAttention::draws_by_head(Gpu& gpu, Kind kind) {
  static std::array<std::optional<bool>, 2> verdicts;
  std::optional<bool>& verdict = verdicts.at(static_cast<size_t>(kind));
  if (verdict) return *verdict;
  const Steering into_scratch;
  const at::TensorOptions options = at::device(gpu.device()).dtype(at::kHalf);
  const at::Tensor zeros = at::zeros({2, 2, 32, 32}, options);
  const at::Tensor identity = at::eye(32, options).expand_as(zeros).contiguous();
  auto last = [](const at::Tensor& tensor) { return tensor.narrow(0, 1, 1).narrow(1, 1, 1); };
  const FusedAttention fused(gpu, kind, false, 1, 0.5);
  const at::Tensor whole = last(fused.run({zeros, zeros, identity, {}}, 7, 0)[0]);
  Tensors part = {last(zeros), last(zeros), last(identity), {}};
  const Tensors forward = fused.run(part, 7, 3);
  part.insert(part.end(), {forward[0], forward[1], last(identity)});
  verdict = at::allclose(forward[0], whole) && at::allclose(fused.run(part, 7, 3)[2].mT(), whole, 0.01);
  return *verdict;
}

Tensors FusedAttention::run(const Tensors& inputs, int64_t key, int64_t first_head) const {
  Tensors in = inputs;
  const at::Tensor& query = inputs[kQuery];
  const int64_t keys = inputs[kKey].size(2);
  for (size_t index = 0; index < in.size(); ++index) {
    const Steering into_scratch;
    if (!in[index].defined()) continue;
    if (kind_ == Kind::kEfficient && (index == kKey || index == kValue))
      in[index] = for_each_head(in[index], query.size(1));
    if (index == kMask) {
      in[kMask] = with_aligned_rows(in[kMask].expand({-1, -1, -1, keys}), true)
                      .expand({query.size(0), query.size(1), query.size(2), keys});
    } else {
      in[index] = index == kLogSumExp ? in[index].contiguous() : with_aligned_rows(in[index]);
    }
  }
  const int64_t offset = first_head * (kind_ == Kind::kFlash ? kFlashDraws : query.size(2) * keys);
  if (dropout_ > 0) gpu_->seek(key, offset);
  if (kind_ == Kind::kFlash) return prefers_cudnn(in) ? cudnn(in) : flash(in, key, offset);
  Tensors results = efficient(in, key, offset);
  for (size_t index = 1; index < results.size() && in.size() > kOutput; ++index) {
    results[index] = for_each_group(results[index], inputs[kKey].size(1));
  }
  return results;
}

// PyTorch's choice does not know that a backward pass follows, which takes only narrower heads.
bool FusedAttention::prefers_cudnn(const Tensors& in) const {
  if (dropout_ > 0 || in[kQuery].size(3) > 128 || in[kQuery].size(2) == 1) return false;
  return at::_fused_sdp_choice(in[kQuery], in[kKey], in[kValue], {}, 0, causal_, scale_,
                               in[kQuery].size(1) != in[kKey].size(1)) ==
         static_cast<int64_t>(at::SDPBackend::cudnn_attention);
}

Tensors FusedAttention::cudnn(const Tensors& in) const {
  if (in.size() == kOutput) {
    const auto made =
        at::_scaled_dot_product_cudnn_attention(in[kQuery], in[kKey], in[kValue], {}, true, 0, causal_, false, scale_);
    return {std::get<0>(made), std::get<1>(made).reshape(in[kQuery].sizes().slice(0, 3))};
  }
  const at::Tensor unused = at::empty({}, in[kQuery].options().dtype(at::kLong));
  const auto [query, key, value] = at::_scaled_dot_product_cudnn_attention_backward(
      lying_like(in[kGradient], in[kQuery]), in[kQuery], in[kKey], in[kValue], lying_like(in[kOutput], in[kQuery]),
      in[kLogSumExp].unsqueeze(3), unused, unused, {}, {}, {}, in[kQuery].size(2), in[kKey].size(2), 0, causal_,
      scale_);
  return {query, key, value};
}

Tensors FusedAttention::flash(const Tensors& in, int64_t key, int64_t offset) const {
  if (in.size() == kOutput) {
    const auto made =
        at::_scaled_dot_product_flash_attention(in[kQuery], in[kKey], in[kValue], dropout_, causal_, false, scale_);
    return {std::get<0>(made), std::get<1>(made)};
  }
  const at::Tensor state = at::empty({2}, in[kQuery].options().dtype(at::kLong));
  if (dropout_ > 0) {
    state[0].fill_(key);
    state[1].fill_(offset);
  }
  const at::Tensor words = state.view(at::kUInt64);
  const auto [query, keys, value] = at::_scaled_dot_product_flash_attention_backward(
      in[kGradient], in[kQuery], in[kKey], in[kValue], in[kOutput], in[kLogSumExp], {}, {}, in[kQuery].size(2),
      in[kKey].size(2), dropout_, causal_, words, words[0], scale_);
  return {query, keys, value};
}

Tensors FusedAttention::efficient(const Tensors& in, int64_t key, int64_t offset) const {
  const int64_t rows = in[kQuery].size(2);
  if (in.size() == kOutput) {
    const auto made = at::_scaled_dot_product_efficient_attention(
        in[kQuery], in[kKey], in[kValue], in[kMask].defined() ? std::optional(in[kMask]) : std::nullopt, true, dropout_,
        causal_, scale_);
    return {std::get<0>(made), std::get<1>(made).narrow(2, 0, rows)};
  }
  at::Tensor log_sums = in[kLogSumExp];
  at::Tensor output = in[kOutput].transpose(1, 2);
  {
    const Steering into_scratch;
    if (rows % kLogSumBlock != 0)
      log_sums = at::constant_pad_nd(log_sums, {0, kLogSumBlock - rows % kLogSumBlock}, INFINITY);
    output = output.contiguous();  // The kernel takes it to lie as its forward pass leaves it.
  }
  const auto [query, keys, value, mask] = at::_scaled_dot_product_efficient_attention_backward(
      in[kGradient], in[kQuery], in[kKey], in[kValue], in[kMask], output.transpose(1, 2), log_sums,
      at::scalar_tensor(key, at::kLong), at::scalar_tensor(offset, at::kLong), dropout_, {true, true, true, false},
      causal_, scale_);
  return {query, keys, value};
}

}  // namespace meshwright
