#include "kernels/common/attention.h"

#include <ATen/ops/ones.h>

#include "kernels/common/allocator.h"
#include "kernels/common/table.h"

namespace meshwright {
namespace {

class WrittenOutAttention {
 public:
  explicit WrittenOutAttention(const KernelSpec& spec)
      : view_{{spec.op}},
        dtype_(spec.input(kQuery).type.dtype == DType::kFloat64 ? at::kDouble : at::kFloat),
        positions_(spec.input(kQuery).piece(spec.seat)[ops::Attention::kPositions]) {
    if (view_.dropout() > 0) noise_ = spec.target.make_draw(dropout_noise(spec));
  }

  Tensors operator()(Tensors& in, Scalars scalars) const {
    return view_.is_backward() ? backward(in, scalars) : forward(in, scalars);
  }

 private:
  Tensors forward(const Tensors& in, Scalars scalars) const {
    const Steering into_scratch;  // The results come out in another order than the plan's.
    at::Tensor weights = scores(in);
    // A row that is masked throughout attends to nothing.
    const at::Tensor log_sum = weights.logsumexp(3).nan_to_num_(NAN, INFINITY, 0);
    weights.sub_(log_sum.unsqueeze(3)).exp_();
    if (noise_) weights.mul_(kept(scalars));
    return {weights.matmul(per_head(in, kValue)), log_sum};
  }

  Tensors backward(const Tensors& in, Scalars scalars) const {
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
    slopes.sub_(gradient.mul(in[kOutput]).sum(3, true)).mul_(weights).mul_(view_.scale());
    auto per_group = [&](const at::Tensor& heads) { return for_each_group(heads, in[kKey].size(1)); };
    return {slopes.matmul(per_head(in, kKey)), per_group(slopes.transpose(2, 3).matmul(in[kQuery].to(dtype_))),
            per_group(dropped.transpose(2, 3).matmul(gradient))};
  }

  at::Tensor per_head(const Tensors& in, AttentionInput which) const {
    return for_each_head(in[which], in[kQuery].size(1)).to(dtype_);
  }

  at::Tensor scores(const Tensors& in) const {
    at::Tensor scores = in[kQuery].to(dtype_).mul(view_.scale()).matmul(per_head(in, kKey).transpose(2, 3));
    if (in[kMask].defined()) scores.add_(in[kMask]);
    if (!view_.causal()) return scores;
    int64_t row = 0;
    for (const Run& run : positions_) {
      const at::Tensor hidden =
          at::ones({run.length, scores.size(3)}, scores.options().dtype(at::kBool)).triu_(run.start + 1);
      scores.narrow(2, std::exchange(row, row + run.length), run.length).masked_fill_(hidden, -INFINITY);
    }
    return scores;
  }

  // Zero where a weight is dropped, and elsewhere the factor that makes up for it.
  at::Tensor kept(Scalars scalars) const {
    const at::Tensor survives = noise_(scalar_of(view_.random_key(), scalars).toLong()).ge_(view_.dropout()).to(dtype_);
    return survives.mul_(view_.dropout() < 1 ? 1 / (1 - view_.dropout()) : 0);
  }

  ops::Attention view_;
  at::ScalarType dtype_;
  std::vector<Run> positions_;  // Of the queries.
  std::function<at::Tensor(int64_t)> noise_;
};

}  // namespace

Kernel written_out_attention(const KernelSpec& spec) { return WrittenOutAttention(spec); }

RandomPiece dropout_noise(const KernelSpec& spec) {
  Buffer scores = spec.input(kQuery);  // They are split as the query is.
  scores.type.shape[3] = spec.input(kKey).type.shape[2];
  scores.type.dtype = DType::kFloat32;
  return {scores, spec.seat, false};
}

void add_attention_kernels(KernelTable& table) {
  table[ops::Attention::kForward] = table[ops::Attention::kBackward] = written_out_attention;
}

}  // namespace meshwright
