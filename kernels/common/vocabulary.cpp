// Dense gradients and losses over a vocabulary of which a rank may hold only a part.
#include <ATen/Parallel.h>
#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/exp.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/sum.h>
#include <torch/library.h>

#include "kernels/common/renumbering.h"
#include "kernels/common/table.h"
#include "ops/indexing.h"
#include "ops/losses.h"

namespace meshwright {
namespace {

// So many elements stay in the cache between the ops of one kernel.
constexpr int64_t kBlockElements = 1 << 15;

// Runs the op with input `input` renumbered, and with Renumbering::kElsewhere as the index that it skips.
template <class Typed>
Kernel skipping_foreign(const KernelSpec& spec, const Renumbering& renumber, const Typed& view, size_t input) {
  if (renumber.changes_nothing()) return aten_kernel(spec.op, spec.target);
  const auto local = std::make_shared<Op>(view.skipping(Renumbering::kElsewhere));
  return [local, renumber, input, kernel = aten_kernel(*local, spec.target), ignored = view.skipped_index()](
             Tensors& in, Scalars scalars) {
    in[input] = renumber(in[input], ignored);
    return kernel(in, scalars);
  };
}

at::Tensor ctc_losses(const at::Tensor& scores, const at::Tensor& targets, const at::Tensor& input_lengths,
                      const at::Tensor& target_lengths, int64_t blank, bool zero_infinity) {
  return std::get<0>(at::_ctc_loss(scores, targets, input_lengths, target_lengths, blank, zero_infinity));
}

at::Tensor ctc_slopes(const at::Tensor& scores, const at::Tensor& targets, const at::Tensor& input_lengths,
                      const at::Tensor& target_lengths, const at::Tensor& gradient, int64_t blank, bool zero_infinity) {
  const auto [losses, table] = at::_ctc_loss(scores, targets, input_lengths, target_lengths, blank, zero_infinity);
  return at::_ctc_loss_backward(gradient, scores, targets, input_lengths, target_lengths, losses, table, blank,
                                zero_infinity);
}

Kernel embedding_backward_kernel(const KernelSpec& spec) {
  return skipping_foreign(spec, Renumbering(spec.output(), 0, spec.seat), ops::EmbeddingBackward{{spec.op}},
                          ops::EmbeddingBackward::kIndices);
}

Kernel nll_loss_kernel(const KernelSpec& spec) {
  const ops::NllLoss loss{{spec.op}};
  const size_t scores = loss.scores();
  const Renumbering renumber(spec.input(scores), spec.input(scores).type.rank() - 1, spec.seat);
  return skipping_foreign(spec, renumber, loss, loss.targets());
}

Kernel softmax_kernel(const KernelSpec& spec) {
  return [&op = spec.op, shape = spec.output_shape(), dtype = spec.output_dtype()](Tensors& in, Scalars) {
    const int64_t width = in[0].size(-1);
    const bool sums = ops::is<ops::SumExp>(op);
    const bool forward = ops::is<ops::LogSoftmax>(op);
    for (at::Tensor& input : in) input = input.reshape({-1, input.size(-1)});
    const at::Tensor result = at::empty({in[0].size(0), shape.back()}, dtype);
    const int64_t block = std::max<int64_t>(kBlockElements * at::get_num_threads() / width, 1);
    for (int64_t row = 0; row < result.size(0); row += block) {
      auto rows = [&](const at::Tensor& tensor) { return tensor.slice(0, row, row + block); };
      at::Tensor out = rows(result);
      if (sums) {
        at::sum_out(out, rows(in[0]).sub(rows(in[1])).exp_(), 1, true);
      } else if (forward) {
        at::sub_out(out, rows(in[0]), rows(in[1])).sub_(rows(in[2]));
      } else {
        at::sub_out(out, rows(in[0]), at::exp_out(out, rows(in[1])).mul_(rows(in[2])));
      }
    }
    return Tensors{result.view(shape)};
  };
}

}  // namespace

// They need not know their place, so aten_kernel serves for them.
TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def(ops::CtcLoss::kForward, ctc_losses);
  library.def(ops::CtcLoss::kBackward, ctc_slopes);
}

void add_vocabulary_kernels(KernelTable& table) {
  table[ops::EmbeddingBackward::kName] = embedding_backward_kernel;
  table[ops::NllLoss::kForward] = table[ops::NllLoss::kBackward] = nll_loss_kernel;
  table[ops::SumExp::kName] = table[ops::LogSoftmax::kName] = table[ops::LogSoftmaxBackward::kName] = softmax_kernel;
}

}  // namespace meshwright
