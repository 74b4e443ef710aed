// Lookups and losses over a vocabulary of which a rank may hold only a part.
#include <ATen/Parallel.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/exp.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/sum.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "kernels/common/allocator.h"
#include "kernels/common/table.h"
#include "ops/indexing.h"
#include "ops/losses.h"

namespace meshwright {
namespace {

constexpr int64_t kElsewhere = -1;
// So many elements stay in the cache between the ops of one kernel.
constexpr int64_t kBlockElements = 1 << 15;

// Turns indices along one dimension of a whole value into positions in the rank's piece.
class Renumbering {
 public:
  Renumbering(const Buffer& buffer, int dim, Seat seat)
      : size_(buffer.type.shape[dim]), held_(buffer.piece(seat)[dim]), positions_({0}) {
    for (const Run& run : held_) positions_.push_back(positions_.back() + run.length);
  }

  bool changes_nothing() const { return positions_.back() == size_; }
  // kElsewhere for what another rank holds, and for `ignored`. Any other index that is out of range throws.
  at::Tensor operator()(const at::Tensor& indices, std::optional<int64_t> ignored = {}) const {
    const Steering into_scratch;
    if (!indices.is_cpu()) return on_gpu(indices.to(at::kLong), ignored);
    at::Tensor result = at::empty(indices.sizes(), at::kLong).copy_(indices);
    for (int64_t& index : std::span(result.data_ptr<int64_t>(), result.numel())) {
      TORCH_CHECK_INDEX(index == ignored || (index >= 0 && index < size_), "index ", index,
                        " is out of range for size ", size_);
      const auto run = std::ranges::upper_bound(held_, index, {}, &Run::end);
      const bool is_here = index != ignored && run != held_.end() && run->start <= index;
      index = is_here ? positions_[run - held_.begin()] + index - run->start : kElsewhere;
    }
    return result;
  }

 private:
  at::Tensor on_gpu(const at::Tensor& indices, std::optional<int64_t> ignored) const {
    const at::Tensor counts = ignored ? indices.ne(*ignored) : at::ones_like(indices, at::kBool);
    auto within = [&](Run run) {
      return indices.ge(run.start).logical_and_(indices.lt(run.end())).logical_and_(counts);
    };
    at::_assert_async(within({0, size_}).eq(counts).all(), "an index is out of range");
    at::Tensor result = at::full_like(indices, kElsewhere);
    for (size_t run = 0; run < held_.size(); ++run) {
      result = at::where(within(held_[run]), indices.add(positions_[run] - held_[run].start), result);
    }
    return result;
  }

  int64_t size_;
  std::vector<Run> held_;
  Ints positions_;  // Of each run's start.
};

// Runs the op with input `input` renumbered, and with kElsewhere as the index that it skips.
template <class Typed>
Kernel skipping_foreign(const KernelSpec& spec, const Renumbering& renumber, const Typed& view, size_t input) {
  if (renumber.changes_nothing()) return aten_kernel(spec.op, spec.target);
  const auto local = std::make_shared<Op>(view.skipping(kElsewhere));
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

Kernel embedding_kernel(const KernelSpec& spec) {
  const Renumbering renumber(spec.input(0), 0, spec.seat);
  if (renumber.changes_nothing()) return aten_kernel(spec.op, spec.target);
  return [renumber, shape = spec.output_shape()](Tensors& in, Scalars) {
    const at::Tensor rows = renumber(in[1]).reshape(-1);
    return Tensors{
        in[0].index_select(0, rows.clamp_min(0)).masked_fill_(rows.eq(kElsewhere).unsqueeze(1), 0).view(shape)};
  };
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
  table[ops::Embedding::kName] = embedding_kernel;
  table[ops::EmbeddingBackward::kName] = embedding_backward_kernel;
  table[ops::NllLoss::kForward] = table[ops::NllLoss::kBackward] = nll_loss_kernel;
  table[ops::SumExp::kName] = table[ops::LogSoftmax::kName] = table[ops::LogSoftmaxBackward::kName] = softmax_kernel;
}

}  // namespace meshwright
