// Ops that find their rows by offsets, lengths or a count of flags. A piece of such an op would not know where it
// begins, so each is recorded as ops that are told the place of every row.
#include <ATen/OpMathType.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_bag_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "ops/losses.h"
#include "shim/recorder/device/storage.h"
#include "shim/recorder/ops/record_op.h"
#include "shim/recorder/ops/registration.h"

namespace meshwright {
namespace {

using at::IntArrayRef;
using at::Tensor;
using Bags = std::tuple<Tensor, Tensor, Tensor, Tensor>;

constexpr int64_t kBagSum = 0;
constexpr int64_t kBagMean = 1;

// Only PyTorch's own backward op reads the results after the first.
Bags padded_bags(const Tensor& table, const Tensor& indices, const Tensor& offsets, bool by_frequency, int64_t mode,
                 bool sparse, const std::optional<Tensor>& weights, bool has_end, std::optional<int64_t> padding) {
  auto as_one_op = [&] {
    return at::native::embedding_bag(table, indices, offsets, by_frequency, mode, sparse, weights, has_end, padding);
  };
  // The tensors with which torch.compile traces have symbols for sizes.
  if (table.key_set().has(c10::DispatchKey::Python)) return as_one_op();
  const bool weighted = weights && weights->defined();
  const int64_t bags = offsets.numel() - (has_end ? 1 : 0);
  const bool well_formed = table.dim() == 2 && indices.dim() == 1 && offsets.dim() == 1 && bags > 0 &&
                           (!weighted || (weights->sizes() == indices.sizes() && weights->dtype() == table.dtype())) &&
                           (!padding || (*padding >= -table.size(0) && *padding < table.size(0)));
  if (!well_formed || by_frequency || (mode != kBagSum && (mode != kBagMean || weighted))) return as_one_op();
  // What belongs to no bag goes to one more, which is dropped.
  const int64_t padding_row = padding ? (*padding + table.size(0)) % table.size(0) : -1;
  Tensor bag = at::searchsorted(offsets, at::arange(indices.numel(), offsets.options()), false, true).sub_(1);
  if (padding) bag.masked_fill_(indices.eq(padding_row), bags);
  auto add_up = [&](const Tensor& rows) {
    return at::zeros({bags + 1, rows.size(1)}, rows.options()).index_add(0, bag, rows).narrow(0, 0, bags);
  };
  const Tensor sizes = add_up(at::ones_like(bag).unsqueeze(1));
  const Tensor rows =
      at::embedding(table, indices, sparse ? padding_row : -1, false, sparse).to(at::toOpMathType(table.scalar_type()));
  const Tensor sums = add_up(weighted ? rows.mul(weights->unsqueeze(1)) : rows);
  const Tensor result = mode == kBagMean ? sums.div(sizes.clamp_min(1)) : sums.clone();
  return {result.to(table.scalar_type()), bag, sizes.squeeze(1), sizes.squeeze(1)};
}

Bags plain_bags(const Tensor& table, const Tensor& indices, const Tensor& offsets, bool by_frequency, int64_t mode,
                bool sparse, const std::optional<Tensor>& weights, bool has_end) {
  return padded_bags(table, indices, offsets, by_frequency, mode, sparse, weights, has_end, std::nullopt);
}

// A mask that repeats along the last dimensions takes whole rows of the source, as for a prompt's image tokens.
Tensor& scatter_by_mask(Tensor& self, const Tensor& mask, const Tensor& source) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_scatter_ only supports boolean masks, but got mask with dtype ",
              mask.scalar_type());
  TORCH_CHECK(self.dtype() == source.dtype(), "masked_scatter: expected self and source to have same dtypes but got ",
              self.scalar_type(), " and ", source.scalar_type());
  Tensor flags = mask.expand(self.sizes());
  if (self.numel() == 0) return self;
  for (int64_t dim = self.dim() - 1; dim >= 0 && (flags.stride(dim) == 0 || flags.size(dim) == 1); --dim) {
    flags = flags.narrow(dim, 0, 1);
  }
  const int64_t width = self.numel() / flags.numel();
  const int64_t rows = source.numel() / width;
  if (rows == 0) {
    TORCH_CHECK(!flags.any().item<bool>(), "Number of elements of source < number of ones in mask");
    return self;
  }
  const Tensor places = flags.flatten().cumsum(0).sub_(1).clamp_min_(0);
  const Tensor picked = source.flatten().narrow(0, 0, rows * width).view({rows, width}).index_select(0, places);
  return self.copy_(picked.view(self.sizes()).where(flags, self));
}

// The first operands of ops::CtcLoss.
torch::jit::Stack ctc_operands(const Tensor& scores, const Tensor& targets, IntArrayRef input_lengths,
                               IntArrayRef target_lengths, int64_t blank) {
  TORCH_CHECK(scores.dim() == 3 && scores.numel() > 0, "log_probs must have three dimensions, and not be empty");
  TORCH_CHECK(targets.dim() == 1 || targets.dim() == 2, "targets must have one or two dimensions");
  TORCH_CHECK(blank >= 0 && blank < scores.size(2), "blank must be in label range");
  TORCH_CHECK(std::ssize(input_lengths) == scores.size(1), "input_lengths must be of size batch_size");
  TORCH_CHECK(std::ssize(target_lengths) == scores.size(1), "target_lengths must be of size batch_size");
  TORCH_CHECK(std::ranges::min(input_lengths) >= 0 && std::ranges::max(input_lengths) <= scores.size(0),
              "Expected input_lengths to lie between 0 and ", scores.size(0), ", but got ", input_lengths);
  const Tensor lengths = at::tensor(target_lengths);
  const int64_t longest = std::ranges::max(target_lengths);
  const bool fits = targets.dim() == 1 ? lengths.sum().item<int64_t>() == targets.size(0)
                                       : targets.size(0) == scores.size(1) && longest <= targets.size(1);
  TORCH_CHECK(fits && std::ranges::min(target_lengths) >= 0, "The target_lengths ", target_lengths,
              " do not fit targets of shape ", targets.sizes());
  Tensor padded = targets.to(scores.device());
  if (targets.dim() == 1) {
    const Tensor places = lengths.cumsum(0).sub(lengths).unsqueeze(1).add(at::arange(longest));
    padded = padded.take(upload(places.clamp_max(targets.size(0) - 1), at::kLong));
  }
  return {scores, padded, upload(at::tensor(input_lengths), at::kLong), upload(lengths, at::kLong)};
}

// The table of forward variables is not kept: the backward op makes it again.
std::tuple<Tensor, Tensor> ctc_loss(const Tensor& scores, const Tensor& targets, IntArrayRef input_lengths,
                                    IntArrayRef target_lengths, int64_t blank, bool zero_infinity) {
  torch::jit::Stack stack = ctc_operands(scores, targets, input_lengths, target_lengths, blank);
  stack.insert(stack.end(), {blank, zero_infinity});
  return {record(find_op(ops::CtcLoss::kForward), stack), at::empty({0}, scores.options())};
}

Tensor ctc_loss_backward(const Tensor& gradient, const Tensor& scores, const Tensor& targets, IntArrayRef input_lengths,
                         IntArrayRef target_lengths, const Tensor&, const Tensor&, int64_t blank, bool zero_infinity) {
  torch::jit::Stack stack = ctc_operands(scores, targets, input_lengths, target_lengths, blank);
  stack.insert(stack.end(), {gradient, blank, zero_infinity});
  return record(find_op(ops::CtcLoss::kBackward), stack);
}

Tensor describe_losses(const Tensor& scores, const Tensor&, const Tensor&, const Tensor&, int64_t, bool) {
  return at::empty({scores.size(1)}, scores.options());
}

Tensor describe_slopes(const Tensor& scores, const Tensor&, const Tensor&, const Tensor&, const Tensor&, int64_t,
                       bool) {
  return at::empty(scores.sizes(), scores.options());
}

}  // namespace

// These are only ever passed to the recorder, so their one kernel is the Meta kernel.
TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def(ops::CtcLoss::kForward, describe_losses);
  library.def(ops::CtcLoss::kBackward, describe_slopes);
}

void register_ragged_ops(torch::Library& kernels, torch::Library& autograd) {
  kernels.impl("masked_scatter_", scatter_by_mask);
  kernels.impl("_ctc_loss", ctc_loss);
  kernels.impl("_ctc_loss_backward", ctc_loss_backward);
  for (torch::Library* library : {&kernels, &autograd}) {
    library->impl("embedding_bag", plain_bags);
    library->impl("embedding_bag.padding_idx", padded_bags);
  }
}

}  // namespace meshwright
