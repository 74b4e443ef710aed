#include "kernels/attention.h"

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/ones.h>

#include "ir/ops.h"
#include "kernels/allocator.h"
#include "kernels/families.h"
#include "kernels/random.h"

namespace meshwright {
namespace {

// The flash kernel reads rows through raw pointers.
at::Tensor with_dense_rows(const at::Tensor& tensor) {
  const bool usable = tensor.stride(3) == 1 && tensor.stride(2) >= tensor.size(3);
  const Steering into_scratch;
  return usable ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// PyTorch's flash kernel for the CPU where it applies. It refuses dropout, and values of another width than the keys.
// Otherwise the probabilities are written out, and made again for the backward pass.
class Attention {
 public:
  explicit Attention(const KernelSpec& spec)
      : op_(spec.op),
        causal_(op_.arg<bool>(kCausalArg)),
        scale_(op_.arg<double>(kScaleArg)),
        dropout_(op_.arg<double>(kDropoutArg)),
        flash_(spec.target.gpu == nullptr && dropout_ == 0 && spec.input_shape(kKey)[3] == spec.input_shape(kValue)[3]),
        dtype_(spec.input(kQuery).type.dtype == DType::kFloat64 ? at::kDouble : at::kFloat) {
    if (dropout_ == 0) return;
    Buffer scores = spec.input(kQuery);  // They are split as the query is.
    scores.type.shape[3] = spec.input(kKey).type.shape[2];
    scores.type.dtype = DType::kFloat32;
    noise_.emplace(scores, spec.seat, spec.target, RandomPiece::Law::kUniform);
  }

  Tensors forward(const Tensors& in, Scalars scalars) const {
    if (flash_) {
      const auto [output, log_sum] =
          at::_scaled_dot_product_flash_attention_for_cpu(with_dense_rows(in[kQuery]), with_dense_rows(in[kKey]),
                                                          with_dense_rows(in[kValue]), 0, causal_, mask(in), scale_);
      return {output, log_sum};
    }
    const Steering into_scratch;  // The results come out in another order than the plan's.
    at::Tensor weights = scores(in);
    // A row that is masked throughout attends to nothing.
    const at::Tensor log_sum = weights.logsumexp(3).nan_to_num_(NAN, INFINITY, 0);
    weights.sub_(log_sum.unsqueeze(3)).exp_();
    if (noise_) weights.mul_(kept(scalars));
    return {weights.matmul(per_head(in, kValue)), log_sum};
  }

  Tensors backward(const Tensors& in, Scalars scalars) const {
    if (flash_) {
      const auto [query, key, value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
          with_dense_rows(in[kGradient]), with_dense_rows(in[kQuery]), with_dense_rows(in[kKey]),
          with_dense_rows(in[kValue]), with_dense_rows(in[kOutput]), in[kLogSumExp], 0, causal_, mask(in), scale_);
      return {query, key, value};
    }
    const Steering into_scratch;
    const at::Tensor gradient = in[kGradient].to(dtype_);
    const at::Tensor weights = scores(in).sub_(in[kLogSumExp].unsqueeze(3)).exp_();
    at::Tensor slopes = gradient.matmul(per_head(in, kValue).transpose(2, 3));
    at::Tensor dropped = weights;
    if (noise_) {
      dropped = kept(scalars);
      slopes.mul_(dropped);
      dropped.mul_(weights);
    }
    slopes.sub_(gradient.mul(in[kOutput]).sum(3, true)).mul_(weights).mul_(scale_);
    auto per_group = [&](const at::Tensor& heads) { return for_each_group(heads, in[kKey].size(1)); };
    return {slopes.matmul(per_head(in, kKey)), per_group(slopes.transpose(2, 3).matmul(in[kQuery].to(dtype_))),
            per_group(dropped.transpose(2, 3).matmul(gradient))};
  }

 private:
  static std::optional<at::Tensor> mask(const Tensors& in) {
    return in[kMask].defined() ? std::optional(row_major(in[kMask])) : std::nullopt;
  }

  at::Tensor per_head(const Tensors& in, AttentionInput which) const {
    return for_each_head(in[which], in[kQuery].size(1)).to(dtype_);
  }

  at::Tensor scores(const Tensors& in) const {
    at::Tensor scores = in[kQuery].to(dtype_).mul(scale_).matmul(per_head(in, kKey).transpose(2, 3));
    if (in[kMask].defined()) scores.add_(in[kMask]);
    if (causal_)
      scores.masked_fill_(at::ones({scores.size(2), scores.size(3)}, scores.options().dtype(at::kBool)).triu_(1),
                          -INFINITY);
    return scores;
  }

  // Zero where a weight is dropped, and elsewhere the factor that makes up for it.
  at::Tensor kept(Scalars scalars) const {
    const at::Tensor survives = noise_->draw(scalar_of(op_.args[kKeyArg], scalars).toLong()).ge_(dropout_).to(dtype_);
    return survives.mul_(dropout_ < 1 ? 1 / (1 - dropout_) : 0);
  }

  const Op& op_;
  bool causal_;
  double scale_;
  double dropout_;
  bool flash_;
  at::ScalarType dtype_;
  std::optional<RandomPiece> noise_;
};

}  // namespace

Kernel attention_kernel(const KernelSpec& spec) {
  return
      [attention = Attention(spec), backward = spec.op.name == ops::kAttentionBackward](Tensors& in, Scalars scalars) {
        return backward ? attention.backward(in, scalars) : attention.forward(in, scalars);
      };
}

}  // namespace meshwright
