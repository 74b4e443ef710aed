// Ops that reduce, scan, sort or transform along some dimensions.
#include "ops/reductions.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/decomposer.h"
#include "ops/registry.h"

namespace meshwright::ops {
namespace {

// Reduces the dimensions in argument `arg`, or all of them.
ShardingRule reduce(std::optional<int> arg, std::optional<Reduction> reduction) {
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

std::optional<double> number_in(const Arg& arg) {
  if (const auto* whole = std::get_if<int64_t>(&arg)) return static_cast<double>(*whole);
  if (const auto* real = std::get_if<double>(&arg)) return *real;
  return std::nullopt;
}

ValueId square(Decomposer& d, ValueId x) { return d.binary("aten::mul.Tensor", x, x); }
ValueId widened_input(Decomposer& d, const Op& op) {
  return d.cast(op.inputs[0], accumulator(d.type(op.outputs[0]).dtype));
}
Ints dims_at(Decomposer& d, const Op& op, size_t arg) {
  return dims_of(op.args.at(arg), d.type(op.inputs[0]).shape.size());
}

double terms_per_sum(Decomposer& d, ValueId x, ValueId sum) {
  return static_cast<double>(d.type(x).elements()) / static_cast<double>(d.type(sum).elements());
}

ValueId average(Decomposer& d, ValueId x, const Ints& dims) {
  const ValueId sum = d.sum(x, dims);
  return d.divide(sum, terms_per_sum(d, x, sum));
}

Replacement mean(Decomposer& d, const Op& op) {
  const Ints over = op.name.overload().empty() ? Ints() : dims_at(d, op, 1);
  return {{d.shaped_as(average(d, widened_input(d, op), over), op.outputs[0])}};
}

template <bool kRoot>
Replacement variance(Decomposer& d, const Op& op) {
  const ValueId x = widened_input(d, op);
  const ValueId centre = average(d, x, dims_at(d, op, 1));
  const ValueId deviation = d.emit("aten::sub.Tensor", {TensorArg{}, TensorArg{}, int64_t{1}}, {x, centre}, d.type(x));
  const ValueId squares = d.sum(square(d, deviation), dims_at(d, op, 1));
  const double freedom = terms_per_sum(d, x, squares) - number_in(op.args[2]).value_or(1);
  const ValueId spread = d.divide(squares, std::max(freedom, 0.0));
  std::vector<ValueId> results = {d.shaped_as(kRoot ? d.unary("aten::sqrt", spread) : spread, op.outputs[0])};
  if (op.outputs.size() == 2) results.push_back(d.shaped_as(centre, op.outputs[1]));
  return results;
}

Replacement vector_norm(Decomposer& d, const Op& op) {
  const double order = number_in(op.args[1]).value_or(0);
  if (order != 1 && order != 2 && order != INFINITY) return std::nullopt;
  const Ints over = dims_at(d, op, 2);
  const ValueId x = widened_input(d, op);
  if (order == 2) return {{d.shaped_as(d.unary("aten::sqrt", d.sum(square(d, x), over)), op.outputs[0])}};
  const ValueId sizes = d.unary("aten::abs", x);
  return {{d.shaped_as(order == 1 ? d.sum(sizes, over) : d.maximum(sizes, over), op.outputs[0])}};
}

}  // namespace

bool Sum::matches(const Op& op) {
  static const OpName of_all("aten::sum");
  static const OpName of_dims("aten::sum.dim_IntList");
  return op.name == of_all || op.name == of_dims;
}

Ints Sum::dims(size_t rank) const {
  Ints dims = op.name.overload().empty() ? Ints() : dims_of(op.args.at(1), rank);
  if (dims.empty()) {
    dims.resize(rank);
    std::iota(dims.begin(), dims.end(), 0);
  }
  std::ranges::sort(dims);
  return dims;
}

void define_reductions(Registry& op) {
  op("sum").rule(reduce({}, Reduction::kSum)).traits({kPassesTerms, kWorthMerging, kAnyStrides});
  op("sum.dim_IntList").rule(reduce(1, Reduction::kSum));
  op("max any").rule(reduce({}, Reduction::kMax));
  op("min all").rule(reduce({}, Reduction::kMin));
  op("amax any.dim any.dims").rule(reduce(1, Reduction::kMax));
  op("amin all.dim all.dims").rule(reduce(1, Reduction::kMin));
  op("amax").traits({kWorthMerging, kAnyStrides});
  op("any all").traits({kAnyStrides, kKeepsUniform});
  op("max.dim min.dim argmax argmin aminmax logsumexp prod.dim_int median.dim nanmedian.dim mode").rule(reduce(1, {}));
  op("kthvalue").rule(reduce(2, {}));
  op("nansum count_nonzero.dim_IntList").rule(tally);
  op("histc").rule(histogram).traits({kConstantNumbers});
  op("renorm").rule(renorm);
  op("mean mean.dim").decomposition(of_reals(mean));
  op("var.correction var_mean.correction").decomposition(of_reals(variance<false>)).traits({kConstantNumbers});
  op("std.correction std_mean.correction").decomposition(of_reals(variance<true>)).traits({kConstantNumbers});
  op("linalg_vector_norm").rule(reduce(2, {})).decomposition(of_reals(vector_norm)).traits({kConstantNumbers});

  op("cumsum").rule(except(1, {{0}}));
  op("cumprod cummax cummin logcumsumexp _fft_r2c _fft_c2r _fft_c2c").rule(except(1));
  op("sort").rule(except(1)).cost(4);
  op("sort.stable topk").rule(except(2)).cost(4);
}

}  // namespace meshwright::ops
