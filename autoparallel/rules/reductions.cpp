// Ops that reduce, scan, sort or transform along some dimensions.
#include "autoparallel/rules/registry.h"
#include "ir/ops.h"

namespace meshwright::rules {
namespace {

// Reduces the dimensions in argument `arg`, or all of them.
Define reduce(std::optional<int> arg, std::optional<Reduction> reduction) {
  return [=](B& b) {
    const Ints dims = arg ? b.dims_arg(*arg) : Ints();
    if (dims.empty() && product(b.output()) != 1) return;  // To any() and all(), an empty list means no dimension.
    b.reduce(dims, reduction);
    if (reduction == Reduction::kSum) b.linear({{0}});
  };
}

// A sum of something other than the elements themselves.
void tally(B& b) { b.reduce(b.dims_arg(1), Reduction::kSum); }

// Without two limits, it takes them from all of the data.
void histogram(B& b) {
  if (b.op().args[2] == b.op().args[3]) return b.decline();
  b.einsum("*->_");
}

// Each slice along the dimension has one norm, of all its elements.
void renorm(B& b) { b.only(b.dims_arg(2).at(0)); }

}  // namespace

void add_reductions(Registry& rules) {
  rules.insert({
      {ops::kSumExp, einsum("*v,*_->*_")},
      {"aten::sum", reduce({}, Reduction::kSum)},
      {"aten::sum.dim_IntList", reduce(1, Reduction::kSum)},
      {"aten::max", reduce({}, Reduction::kMax)},
      {"aten::min", reduce({}, Reduction::kMin)},
      {"aten::amax", reduce(1, Reduction::kMax)},
      {"aten::amin", reduce(1, Reduction::kMin)},
      {"aten::any", reduce({}, Reduction::kMax)},
      {"aten::all", reduce({}, Reduction::kMin)},
      {"aten::any.dim", reduce(1, Reduction::kMax)},
      {"aten::all.dim", reduce(1, Reduction::kMin)},
      {"aten::any.dims", reduce(1, Reduction::kMax)},
      {"aten::all.dims", reduce(1, Reduction::kMin)},
      {"aten::max.dim", reduce(1, {})},
      {"aten::min.dim", reduce(1, {})},
      {"aten::argmax", reduce(1, {})},
      {"aten::argmin", reduce(1, {})},
      {"aten::logsumexp", reduce(1, {})},
      {"aten::prod.dim_int", reduce(1, {})},
      {"aten::linalg_vector_norm", reduce(2, {})},
      {"aten::aminmax", reduce(1, {})},
      {"aten::kthvalue", reduce(2, {})},
      {"aten::median.dim", reduce(1, {})},
      {"aten::nanmedian.dim", reduce(1, {})},
      {"aten::mode", reduce(1, {})},
      {"aten::nansum", tally},
      {"aten::count_nonzero.dim_IntList", tally},
      {"aten::histc", histogram},
      {"aten::renorm", renorm},

      {"aten::_softmax", except(1)},
      {"aten::_safe_softmax", except(1)},
      {"aten::_log_softmax", except(1)},
      {"aten::_softmax_backward_data", except(2)},
      {"aten::_log_softmax_backward_data", except(2)},
      {"aten::cumsum", except(1, {{0}})},
      {"aten::cumprod", except(1)},
      {"aten::cummax", except(1)},
      {"aten::cummin", except(1)},
      {"aten::logcumsumexp", except(1)},
      {"aten::sort", except(1)},
      {"aten::sort.stable", except(2)},
      {"aten::topk", except(2)},
      {"aten::_fft_r2c", except(1)},
      {"aten::_fft_c2r", except(1)},
      {"aten::_fft_c2c", except(1)},
  });
}

}  // namespace meshwright::rules
