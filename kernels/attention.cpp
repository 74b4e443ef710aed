#include "kernels/attention.h"

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/ones.h>

#include "ir/ops.h"
#include "ir/strides.h"
#include "kernels/allocator.h"
#include "kernels/cpu/banded_attention.h"
#include "kernels/cpu/primitive.h"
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

// With more keys, a band of scores no longer stays in the cache.
constexpr int64_t kLongestBand = 2048;

BandedAttention::Heads heads_of(const at::Tensor& tensor) {
  BandedAttention::Heads heads{static_cast<float*>(tensor.data_ptr())};
  std::ranges::copy(tensor.strides(), heads.strides.begin());
  return heads;
}

// In single precision it goes band by band. Otherwise PyTorch's flash kernel for the CPU serves, which refuses dropout,
// and values of another width than the keys. Failing both, the probabilities are written out, and made again for the
// backward pass.
class Attention {
 public:
  explicit Attention(const KernelSpec& spec)
      : op_(spec.op),
        causal_(op_.arg<bool>(kCausalArg)),
        scale_(op_.arg<double>(kScaleArg)),
        dropout_(op_.arg<double>(kDropoutArg)),
        flash_(spec.target.gpu == nullptr && dropout_ == 0 && spec.input_shape(kKey)[3] == spec.input_shape(kValue)[3]),
        dtype_(spec.input(kQuery).type.dtype == DType::kFloat64 ? at::kDouble : at::kFloat) {
    banded_ = is_banded(spec);
    for (size_t index = 0; banded_ && index < op_.outputs.size(); ++index) {
      const bool wanted = op_.outputs[index] != kNoValue;
      Shape shape = wanted ? spec.output_shape(index) : spec.input_shape(index);
      if (!wanted && op_.name == ops::kAttention) shape = result_shape(spec, index);
      results_.push_back({shape, dense_strides(shape, wanted ? spec.output(index).strides : Ints())});
    }
    if (dropout_ == 0) return;
    Buffer scores = spec.input(kQuery);  // They are split as the query is.
    scores.type.shape[3] = spec.input(kKey).type.shape[2];
    scores.type.dtype = DType::kFloat32;
    noise_.emplace(scores, spec.seat, spec.target, RandomPiece::Law::kUniform);
  }

  Tensors forward(const Tensors& in, Scalars scalars) const {
    if (banded_) return run_banded(in, scalars);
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
    if (banded_) return run_banded(in, scalars);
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
  static Shape result_shape(const KernelSpec& spec, size_t index) {
    Shape shape = spec.input_shape(kQuery);
    shape.pop_back();
    if (index == 0) shape.push_back(spec.input_shape(kValue)[3]);
    return shape;
  }

  bool is_banded(const KernelSpec& spec) const {
    auto usable = [&](BufferId id) {
      return id == kNoValue || (spec.buffers[id].type.dtype == DType::kFloat32 && spec.buffers[id].type.elements() > 0);
    };
    return spec.target.gpu == nullptr && spec.target.tuned && std::ranges::all_of(op_.inputs, usable) &&
           (!flash_ || spec.input_shape(kKey)[2] <= kLongestBand);
  }

  Tensors run_banded(const Tensors& in, Scalars scalars) const {
    Tensors results;
    for (const Array& result : results_) results.push_back(at::empty_strided(result.shape, result.strides, at::kFloat));
    const bool backward = in.size() > kGradient;
    const at::Tensor& query = in[kQuery];
    const int64_t keys = in[kKey].size(2);
    BandedAttention work{
        query.size(0),      query.size(1), in[kKey].size(1),           query.size(2), keys, query.size(3),
        in[kValue].size(3), causal_,       static_cast<float>(scale_), dropout_};
    if (noise_) {
      work.noise = &noise_->elements();
      work.noise_key = scalar_of(op_.args[kKeyArg], scalars).toLong();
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
    const Steering into_scratch;
    const at::Tensor scratch = at::empty(work.scratch_floats(), at::kFloat);
    work.run(scratch.mutable_data_ptr<float>());
    return results;
  }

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
  bool banded_ = false;
  std::vector<Array> results_;  // For that.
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
