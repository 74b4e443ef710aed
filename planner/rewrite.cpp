#include "planner/rewrite.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>

#include "autoparallel/losses.h"
#include "autoparallel/widening.h"
#include "ir/graph_builder.h"
#include "ir/ops.h"
#include "ir/ragged_ops.h"
#include "planner/repeats.h"

namespace meshwright {
namespace {

// The values that stand for an op's outputs, or nothing if it stays.
using Replacement = std::optional<std::vector<ValueId>>;

std::optional<double> number_in(const Arg& arg) {
  if (const auto* whole = std::get_if<int64_t>(&arg)) return static_cast<double>(*whole);
  if (const auto* real = std::get_if<double>(&arg)) return *real;
  return std::nullopt;
}

// Sums of 16-bit floats would overflow or lose their small terms.
DType accumulator(DType dtype) { return item_size(dtype) == 2 ? DType::kFloat32 : dtype; }

class Rewriter {
 public:
  explicit Rewriter(GraphBuilder& builder) : b_(builder) {}

  Replacement replace(const Op& op) {
    auto usable = [&](ValueId value) { return is_floating(b_.type(value).dtype) && b_.type(value).elements() > 0; };
    if (op.inputs.empty() || op.inputs[0] == kNoValue) return std::nullopt;
    if (op.name == "aten::convolution_backward") return convolution_backward(op);
    if (op.name == "aten::cat") return cat(op);
    if (op.name == "aten::bincount") return bincount(op);
    if (!usable(op.inputs[0])) return std::nullopt;
    if (op.name == "aten::_grouped_mm") return grouped_matmul(op);
    if (op.name == "aten::mean" || op.name == "aten::mean.dim") return mean(op);
    if (op.name == "aten::var.correction" || op.name == "aten::var_mean.correction") return variance(op, false);
    if (op.name == "aten::std.correction" || op.name == "aten::std_mean.correction") return variance(op, true);
    if (op.name == "aten::linalg_vector_norm") return norm(op);
    if (op.name == "aten::_log_softmax" || op.name == "aten::_log_softmax_backward_data") return log_softmax(op);
    if (op.name == "aten::nll_loss_forward" || op.name == "aten::nll_loss2d_forward") return nll_loss(op);
    for (const PointwiseLoss& loss : kPointwiseLosses) {
      if (op.name == loss.name) return pointwise_loss(op, loss.reduction_arg);
    }
    return std::nullopt;
  }

 private:
  ValueId unary(const char* name, ValueId x) { return b_.emit(name, {TensorArg{}}, {x}, b_.type(x)); }
  ValueId square(ValueId x) { return b_.emit("aten::mul.Tensor", {TensorArg{}, TensorArg{}}, {x, x}, b_.type(x)); }
  ValueId divide(ValueId x, double by) { return b_.emit("aten::div.Scalar", {TensorArg{}, by}, {x}, b_.type(x)); }

  // Keeps the reduced dimensions, with size 1. An empty list means all.
  ValueId reduce(ValueId x, const Ints& dims, bool by_max = false) {
    TensorType type = b_.type(x);
    for (int dim = 0; dim < type.rank(); ++dim) {
      if (dims.empty() || std::ranges::count(dims, dim) > 0) type.shape[dim] = 1;
    }
    if (by_max) return b_.emit("aten::amax", {TensorArg{}, dims, true}, {x}, type);
    return b_.emit("aten::sum.dim_IntList", {TensorArg{}, dims, true, {}}, {x}, type);
  }

  double terms_per_sum(ValueId x, ValueId sum) const {
    return static_cast<double>(b_.type(x).elements()) / static_cast<double>(b_.type(sum).elements());
  }
  ValueId average(ValueId x, const Ints& dims) {
    const ValueId sum = reduce(x, dims);
    return divide(sum, terms_per_sum(x, sum));
  }
  ValueId widened_input(const Op& op) { return b_.cast(op.inputs[0], accumulator(b_.type(op.outputs[0]).dtype)); }
  Ints dims(const Op& op, size_t arg) const { return dims_of(op.args.at(arg), b_.type(op.inputs[0]).shape.size()); }
  ValueId shaped_as(ValueId x, ValueId model) {
    return b_.cast(b_.reshape(x, b_.type(model).shape), b_.type(model).dtype);
  }

  Replacement mean(const Op& op) {
    const Ints over = op.name == "aten::mean" ? Ints() : dims(op, 1);
    return {{shaped_as(average(widened_input(op), over), op.outputs[0])}};
  }

  Replacement variance(const Op& op, bool root) {
    const ValueId x = widened_input(op);
    const ValueId centre = average(x, dims(op, 1));
    const ValueId deviation =
        b_.emit("aten::sub.Tensor", {TensorArg{}, TensorArg{}, int64_t{1}}, {x, centre}, b_.type(x));
    const ValueId squares = reduce(square(deviation), dims(op, 1));
    const double freedom = terms_per_sum(x, squares) - number_in(op.args[2]).value_or(1);
    const ValueId spread = divide(squares, std::max(freedom, 0.0));
    std::vector<ValueId> results = {shaped_as(root ? unary("aten::sqrt", spread) : spread, op.outputs[0])};
    if (op.outputs.size() == 2) results.push_back(shaped_as(centre, op.outputs[1]));
    return results;
  }

  Replacement norm(const Op& op) {
    const double order = number_in(op.args[1]).value_or(0);
    if (order != 1 && order != 2 && order != INFINITY) return std::nullopt;
    const ValueId x = widened_input(op);
    const ValueId result = order == 2 ? unary("aten::sqrt", reduce(square(x), dims(op, 2)))
                                      : reduce(unary("aten::abs", x), dims(op, 2), order == INFINITY);
    return {{shaped_as(result, op.outputs[0])}};
  }

  // The same op with a sum for its mean. Nothing if it has no mean, or if half precision could not hold the sum.
  Replacement summed(Op op, int reduction_arg) {
    if (op.arg<int64_t>(reduction_arg) != kReduceMean || b_.type(op.outputs[0]).dtype == DType::kFloat16) return {};
    op.args[reduction_arg] = kReduceSum;
    return copy_of(std::move(op));
  }

  std::vector<ValueId> copy_of(Op op) {
    for (ValueId& output : op.outputs) output = b_.add_value(b_.type(output));
    b_.append(op);
    return op.outputs;
  }

  // A cache of keys and values begins as an empty tensor of one dimension, which has no factors to share.
  Replacement cat(const Op& op) {
    const TensorType type = b_.type(op.outputs[0]);
    std::vector<ValueId> parts = op.inputs;
    const bool has_empty = std::erase_if(parts, [&](ValueId part) { return b_.type(part).elements() == 0; }) > 0;
    if (parts.empty() || (parts.size() > 1 && !has_empty)) return std::nullopt;
    for (ValueId& part : parts) part = b_.cast(part, type.dtype);
    if (parts.size() == 1) return parts;
    return {{b_.emit("aten::cat", {TensorListArg{static_cast<int>(parts.size())}, op.args.at(1)}, parts, type)}};
  }

  Replacement log_softmax(const Op& op) {
    const ValueId x = op.inputs[0];
    const TensorType type = b_.type(x);
    const Ints last = {type.rank() - 1};
    if (type.rank() == 0 || dims(op, op.inputs.size()) != last || item_size(type.dtype) == 2 ||
        type != b_.type(op.outputs[0])) {
      return std::nullopt;
    }
    const std::vector<Arg> three(3, TensorArg{});
    if (op.inputs.size() == 2)
      return {{b_.emit(ops::kLogSoftmaxBackward, three, {x, op.inputs[1], reduce(x, last)}, type)}};
    const ValueId peak = reduce(x, last, true);
    const ValueId sum = b_.emit(ops::kSumExp, {TensorArg{}, TensorArg{}}, {x, peak}, b_.type(peak));
    return {{b_.emit(ops::kLogSoftmax, three, {x, peak, unary("aten::log", sum)}, type)}};
  }

  // It comes from the targets alone, so that it is known before the first micro-batch begins.
  ValueId total_weight(const Op& op) {
    const ValueId targets =
        b_.reshape(op.inputs[1], b_.type(op.inputs[1]).rank() == 0 ? Shape{1} : b_.type(op.inputs[1]).shape);
    const Shape shape = b_.type(targets).shape;
    const DType dtype = accumulator(b_.type(op.outputs[1]).dtype);
    const ValueId ignored = b_.emit("aten::eq.Scalar", {TensorArg{}, op.args[4]}, {targets}, {DType::kBool, shape});
    auto unless_ignored = [&](ValueId x) {
      return b_.emit("aten::masked_fill.Scalar", {TensorArg{}, TensorArg{}, int64_t{0}}, {x, ignored}, b_.type(x));
    };
    ValueId weights = b_.emit(ops::kFull, {int64_t{1}}, {}, {dtype, shape});
    if (const ValueId classes = op.inputs[2]; classes != kNoValue) {
      const ValueId picks = unless_ignored(b_.cast(targets, DType::kInt64));
      weights = b_.cast(b_.emit("aten::index.Tensor", {TensorArg{}, TensorListArg{1}}, {classes, picks},
                                {b_.type(classes).dtype, shape}),
                        dtype);
    }
    return shaped_as(reduce(unless_ignored(weights), {}), op.outputs[1]);
  }

  Replacement nll_loss(const Op& op) {
    Replacement results = summed(op, 3);
    if (!results && op.arg<int64_t>(3) != kReduceSum) return results;
    const bool mean = results.has_value();
    if (!mean) results = copy_of(op);
    (*results)[1] = total_weight(op);
    if (!mean) return results;
    ValueId& loss = (*results)[0];
    loss = b_.emit("aten::div.Tensor", {TensorArg{}, TensorArg{}}, *results, b_.type(loss));
    return results;
  }

  Replacement pointwise_loss(const Op& op, int reduction_arg) {
    const Replacement sum = summed(op, reduction_arg);
    if (!sum) return std::nullopt;
    const int64_t terms = std::max(b_.type(op.inputs[0]).elements(), b_.type(op.inputs[1]).elements());
    return {{divide(sum->front(), static_cast<double>(terms))}};
  }

  // The three gradients sum over different factors, so each is its own op.
  Replacement convolution_backward(const Op& op) {
    std::vector<ValueId> results = op.outputs;
    for (const int which : {0, 1}) {
      if (results[which] == kNoValue) continue;
      const char* name = which == 0 ? ops::kConvolutionInputGrad : ops::kConvolutionWeightGrad;
      results[which] = b_.emit(name, op.args, op.inputs, b_.type(results[which]));
    }
    if (results[2] != kNoValue) {
      Ints over(b_.type(op.inputs[0]).shape.size());
      std::iota(over.begin(), over.end(), 0);
      over.erase(over.begin() + 1);
      results[2] = shaped_as(reduce(op.inputs[0], over), results[2]);
    }
    return results;
  }

  // The size of the result is known by now, so each piece of the indices can count into all of it.
  Replacement bincount(const Op& op) {
    const TensorType type = b_.type(op.outputs[0]);
    const ValueId bins = b_.cast(op.inputs[0], DType::kInt64);
    const ValueId weights = op.inputs[1] == kNoValue
                                ? b_.emit(ops::kFull, {int64_t{1}}, {}, {type.dtype, b_.type(bins).shape})
                                : b_.cast(op.inputs[1], type.dtype);
    return {{b_.emit("aten::index_add", {TensorArg{}, int64_t{0}, TensorArg{}, TensorArg{}, int64_t{1}},
                     {b_.emit(ops::kFull, {int64_t{0}}, {}, type), bins, weights}, type)}};
  }

  ValueId count_to(int64_t end) {
    return b_.emit("aten::arange", {end, static_cast<int64_t>(DType::kInt64), {}, DeviceArg{}, {}}, {},
                   {DType::kInt64, {end}});
  }

  // The matmuls of a mixture of experts. Its offsets are where each group ends along a 2-D operand.
  Replacement grouped_matmul(const Op& op) {
    const TensorType type = b_.type(op.outputs[0]);
    const ValueId a = op.inputs[0];
    const ValueId b = op.inputs[1];
    if (op.inputs[2] == kNoValue) return {{b_.emit("aten::bmm", {TensorArg{}, TensorArg{}}, {a, b}, type)}};
    auto emit = [&](const char* name, ValueId left, ValueId right, int64_t rows, const Shape& shape) {
      const ValueId ends = b_.cast(op.inputs[2], DType::kInt64);
      const ValueId groups =
          b_.emit("aten::searchsorted.Tensor", {TensorArg{}, TensorArg{}, false, true, {}, TensorArg{}},
                  {ends, count_to(rows), kNoValue}, {DType::kInt64, {rows}});
      return b_.emit(name, std::vector<Arg>(4, TensorArg{}), {left, right, groups, count_to(b_.type(ends).elements())},
                     {type.dtype, shape});
    };
    if (type.rank() == 3) return {{emit(ops::kMatmulPerGroup, a, b, b_.type(b).shape[0], type.shape)}};
    if (b_.type(a).rank() == 2) return {{emit(ops::kGroupedMatmul, a, b, type.shape[0], type.shape)}};
    const ValueId rows = b_.permute(b, {1, 0});
    const Shape transposed = {type.shape[1], type.shape[0]};
    return {{b_.permute(emit(ops::kGroupedMatmul, rows, b_.permute(a, {0, 2, 1}), transposed[0], transposed), {1, 0})}};
  }

  GraphBuilder& b_;
};

}  // namespace

Graph rewrite(const Graph& graph) {
  Graph result = graph;
  result.ops.clear();
  GraphBuilder builder(result);
  Rewriter rewriter(builder);
  std::map<ValueId, ValueId> renamed;
  auto rename = [&](ValueId& value) {
    if (const auto found = renamed.find(value); found != renamed.end()) value = found->second;
  };

  for (Op op : graph.ops) {
    builder.set_origin(op.origin, op.module, op.backward);
    std::ranges::for_each(op.inputs, rename);
    if (const Replacement replacement = rewriter.replace(op)) {
      for (size_t i = 0; i < op.outputs.size(); ++i) renamed[op.outputs[i]] = (*replacement)[i];
    } else {
      builder.append(std::move(op));
    }
  }
  for (GraphOutput& output : result.outputs) rename(output.value);
  merge_repeats(result);
  remove_dead_ops(result);
  widen_gradients(result);
  return result;
}

}  // namespace meshwright
