// Attention on the GPU's fused kernels, wherever a rank's piece lies in the whole.
//
// The backward pass must drop what the forward pass dropped, though the plan may divide it in another way. Each head
// therefore draws from the place that it would have in one call on the whole batch.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "kernels/common/allocator.h"
#include "kernels/common/attention.h"
#include "kernels/cuda/fused_attention.h"
#include "kernels/cuda/target.h"

namespace meshwright {
namespace {

// Gives `visit` each run's position in the piece, and the run.
template <class Visit>
void for_each_run(const std::vector<Run>& runs, Visit visit) {
  int64_t position = 0;
  for (const Run& run : runs) visit(std::exchange(position, position + run.length), run);
}

class GpuAttention {
 public:
  GpuAttention(const KernelSpec& spec, FusedAttention fused)
      : view_{{spec.op}},
        fused_(fused),
        backward_(view_.is_backward()),
        whole_(spec.input(kQuery).type.shape),
        piece_(spec.input(kQuery).piece(spec.seat)) {}

  Tensors operator()(Tensors& in, Scalars scalars) const {
    if (view_.dropout() == 0) return fused_.run(in, 0, 0);
    const int64_t key = scalar_of(view_.random_key(), scalars).toLong();
    const Shape shape = shape_of(piece_);
    if (shape[1] == whole_[1] && shape[2] == whole_[2] && piece_[0].size() == 1) {
      return fused_.run(in, key, piece_[0][0].start * whole_[1]);
    }
    const Steering into_scratch;
    const int64_t groups = in[kKey].size(1);
    for (const AttentionInput each : {kKey, kValue}) in[each] = for_each_head(in[each], shape[1]);
    if (shape[2] < whole_[2]) fill_in_rows(in);
    Tensors results = run_in_parts(in, key);
    for (size_t index = 0; index < results.size(); ++index) {
      if (backward_ && index > 0) {
        results[index] = for_each_group(results[index], groups);
      } else if (shape[2] < whole_[2]) {
        results[index] = own_rows(results[index]);
      }
    }
    return results;
  }

 private:
  // A row's draws depend on its position. Other ranks' rows are zeros here, which add nothing to a gradient.
  void fill_in_rows(Tensors& in) const {
    for (size_t index = 0; index < in.size(); ++index) {
      const bool repeats =
          index == kMask && (!in[kMask].defined() || (in[kMask].size(2) == 1 && shape_of(piece_)[2] > 1));
      if (index == kKey || index == kValue || repeats) continue;
      Shape shape = in[index].sizes().vec();
      shape[2] = whole_[2];
      const at::Tensor all = at::zeros(shape, in[index].options());
      for_each_run(piece_[2], [&](int64_t position, Run rows) {
        all.narrow(2, rows.start, rows.length).copy_(in[index].narrow(2, position, rows.length));
      });
      in[index] = all;
    }
  }

  at::Tensor own_rows(const at::Tensor& all) const {
    Shape shape = all.sizes().vec();
    shape[2] = shape_of(piece_)[2];
    at::Tensor own = at::empty(shape, all.options());
    for_each_run(piece_[2], [&](int64_t position, Run rows) {
      own.narrow(2, position, rows.length).copy_(all.narrow(2, rows.start, rows.length));
    });
    return own;
  }

  // One call for each stretch of heads that follow each other in the whole batch.
  Tensors run_in_parts(const Tensors& in, int64_t key) const {
    Tensors results;
    auto run = [&](Run rows, Run heads, int64_t first_head) {
      auto part = [&](at::Tensor tensor) {
        if (tensor.defined() && tensor.size(0) > 1) tensor = tensor.narrow(0, rows.start, rows.length);
        return tensor.defined() && tensor.size(1) > 1 ? tensor.narrow(1, heads.start, heads.length) : tensor;
      };
      Tensors operands;
      std::ranges::transform(in, std::back_inserter(operands), part);
      const Tensors made = fused_.run(operands, key, first_head);
      for (size_t index = 0; index < made.size(); ++index) {
        Shape shape = made[index].sizes().vec();
        std::copy_n(in[kQuery].sizes().begin(), 2, shape.begin());
        if (results.size() == index) results.push_back(at::empty(shape, made[index].options()));
        part(results[index]).copy_(made[index]);
      }
    };
    const bool all_heads = in[kQuery].size(1) == whole_[1];
    for_each_run(piece_[0], [&](int64_t position, Run rows) {
      const int64_t step = all_heads ? rows.length : 1;
      for (int64_t row = 0; row < rows.length; row += step) {
        for_each_run(piece_[1], [&](int64_t head, Run heads) {
          run({position + row, step}, {head, heads.length}, (rows.start + row) * whole_[1] + heads.start);
        });
      }
    });
    return results;
  }

  ops::Attention view_;
  FusedAttention fused_;
  bool backward_;
  Shape whole_;
  Region piece_;  // Of the query.
};

Kernel gpu_attention_kernel(const KernelSpec& spec, Gpu& gpu) {
  if (has_some_positions(spec) && ops::Attention{{spec.op}}.dropout() == 0)
    return attention_by_position(spec, [&gpu](const KernelSpec& part) { return gpu_attention_kernel(part, gpu); });
  const std::optional<FusedAttention> fused = FusedAttention::choose(gpu, spec);
  return fused ? GpuAttention(spec, *fused) : written_out_attention(spec);
}

}  // namespace

void add_cuda_attention_kernels(KernelTable& table, Gpu& gpu) {
  table[ops::Attention::kForward] =
      table[ops::Attention::kBackward] = [&gpu](const KernelSpec& spec) { return gpu_attention_kernel(spec, gpu); };
}

}  // namespace meshwright
