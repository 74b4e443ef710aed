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
#include "planner/casts.h"
#include "planner/repeats.h"
#include "utility"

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
    if (op.name == ops::kCast || op.name == "aten::nll_loss_backward") makers_.emplace(op.outputs[0], op);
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
    if (op.inputs.size() == 2) return {{log_softmax_backward(x, op.inputs[1])}};
    const Op* cast = maker(x, ops::kCast);
    const bool is_widened = cast != nullptr && is_16_bit_real(b_.type(cast->inputs[0]).dtype);
    const ValueId scores = is_widened ? cast->inputs[0] : x;
    const ValueId peak = b_.cast(reduce(scores, last, true), type.dtype);
    const ValueId sum = b_.emit(ops::kSumExp, {TensorArg{}, TensorArg{}}, {scores, peak}, b_.type(peak));
    const Op parts{ops::kLogSoftmax, std::vector<Arg>(3, TensorArg{}), {scores, peak, unary("aten::log", sum)}};
    const ValueId result = b_.emit(parts.name, parts.args, parts.inputs, type);
    makers_.emplace(result, parts);
    return {{result}};
  }

  const Op* maker(ValueId value, std::string_view name) const {
    const auto found = makers_.find(value);
    return found != makers_.end() && found->second.name == name ? &found->second : nullptr;
  }

  ValueId binary(const char* name, ValueId x, ValueId y) {
    return b_.emit(name, {TensorArg{}, TensorArg{}}, {x, y}, b_.type(x));
  }
  ValueId add(ValueId x, ValueId y) {
    return b_.emit("aten::add.Tensor", {TensorArg{}, TensorArg{}, int64_t{1}}, {x, y}, b_.type(x));
  }

  // What a negative log likelihood takes besides its scores.
  struct Targets {
    ValueId classes;
    ValueId class_weights;
    Arg ignored;
  };

  ValueId unless_ignored(ValueId x, const Targets& targets) {
    const ValueId ignored = b_.emit("aten::eq.Scalar", {TensorArg{}, targets.ignored}, {targets.classes},
                                    {DType::kBool, b_.type(targets.classes).shape});
    return b_.emit("aten::masked_fill.Scalar", {TensorArg{}, TensorArg{}, int64_t{0}}, {x, ignored}, b_.type(x));
  }

  // Each of `terms` times its target's weight.
  ValueId weighted(ValueId terms, const Targets& targets) {
    if (targets.class_weights == kNoValue) return unless_ignored(terms, targets);
    const ValueId picks = unless_ignored(b_.cast(targets.classes, DType::kInt64), targets);
    const ValueId weights =
        b_.emit("aten::index.Tensor", {TensorArg{}, TensorListArg{1}}, {targets.class_weights, picks},
                {b_.type(targets.class_weights).dtype, b_.type(picks).shape});
    return unless_ignored(binary("aten::mul.Tensor", terms, b_.cast(weights, b_.type(terms).dtype)), targets);
  }

  // It comes from the targets alone, so that it is known before the first micro-batch begins.
  ValueId total_weight(const Op& op) {
    const Shape shape = b_.type(op.inputs[1]).rank() == 0 ? Shape{1} : b_.type(op.inputs[1]).shape;
    const ValueId ones = b_.emit(ops::kFull, {int64_t{1}}, {}, {accumulator(b_.type(op.outputs[1]).dtype), shape});
    const ValueId weights = weighted(ones, {b_.reshape(op.inputs[1], shape), op.inputs[2], op.args[4]});
    return shaped_as(reduce(weights, {}), op.outputs[1]);
  }

  // It picks from the scores, so that their log_softmax is never stored.
  Replacement cross_entropy(const Op& op, const Op& softmax) {
    const auto [scores, peak, log_sum] = std::tuple(softmax.inputs[0], softmax.inputs[1], softmax.inputs[2]);
    const TensorType rows{b_.type(scores).dtype, b_.type(op.inputs[1]).shape};
    Op pick{op.name, op.args, {scores, op.inputs[1], kNoValue}, {b_.add_value(rows), b_.add_value({rows.dtype, {}})}};
    pick.args[3] = kReduceNone;
    b_.append(pick);
    const ValueId gaps = add(b_.cast(pick.outputs[0], b_.type(peak).dtype), b_.reshape(peak, rows.shape));
    const ValueId losses =
        weighted(add(gaps, b_.reshape(log_sum, rows.shape)), {op.inputs[1], op.inputs[2], op.args[4]});
    if (op.arg<int64_t>(3) == kReduceNone)
      return {{losses, b_.emit(ops::kFull, {int64_t{0}}, {}, b_.type(op.outputs[1]))}};
    const ValueId sum = shaped_as(reduce(losses, {}), op.outputs[0]);
    const ValueId total = total_weight(op);
    return {{op.arg<int64_t>(3) == kReduceMean ? binary("aten::div.Tensor", sum, total) : sum, total}};
  }

  // After a negative log likelihood, each row of the gradient has one element. The result is then one pointwise chain
  // on the scores.
  ValueId log_softmax_backward(ValueId gradient, ValueId logs) {
    constexpr int64_t kMostExactClasses = 1 << 24;
    const TensorType type = b_.type(logs);
    const std::vector<Arg> three(3, TensorArg{});
    const Op* loss = maker(gradient, "aten::nll_loss_backward");
    if (loss == nullptr || type.rank() != 2 || type.shape[1] > kMostExactClasses)
      return b_.emit(ops::kLogSoftmaxBackward, three, {gradient, logs, reduce(gradient, {type.rank() - 1})}, type);

    const Targets targets{loss->inputs[2], loss->inputs[3], loss->args[5]};
    const Shape column = {type.shape[0], 1};
    ValueId slope = loss->inputs[0];
    if (loss->arg<int64_t>(4) == kReduceMean) slope = binary("aten::div.Tensor", slope, loss->inputs[4]);
    slope = b_.reshape(weighted(b_.expand(unary("aten::neg", slope), {type.shape[0]}), targets), column);
    const ValueId classes = b_.cast(count_to(type.shape[1]), type.dtype);
    const ValueId wanted = b_.reshape(b_.cast(targets.classes, type.dtype), column);
    const ValueId zero = b_.emit(ops::kFull, {int64_t{0}}, {}, {type.dtype, {}});
    if (const Op* softmax = maker(logs, ops::kLogSoftmax)) logs = b_.emit(softmax->name, three, softmax->inputs, type);
    const ValueId is_target =
        b_.emit("aten::eq.Tensor", {TensorArg{}, TensorArg{}}, {classes, wanted}, {DType::kBool, type.shape});
    const ValueId sparse = b_.emit("aten::where.self", three, {is_target, slope, zero}, type);
    return b_.emit(ops::kLogSoftmaxBackward, three, {sparse, logs, slope}, type);
  }

  Replacement nll_loss(const Op& op) {
    const Op* softmax = maker(op.inputs[0], ops::kLogSoftmax);
    if (softmax != nullptr && b_.type(op.inputs[0]).rank() == 2) return cross_entropy(op, *softmax);
    Replacement results = summed(op, 3);
    if (!results && op.arg<int64_t>(3) != kReduceSum) return results;
    const bool mean = results.has_value();
    if (!mean) results = copy_of(op);
    (*results)[1] = total_weight(op);
    if (mean) (*results)[0] = binary("aten::div.Tensor", (*results)[0], (*results)[1]);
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
  std::map<ValueId, Op> makers_;  // Of the values that a cross-entropy is made of.
};

}  // namespace

Graph rewrite(const Graph& graph) {
  Graph result = graph;
  reshape_in_16_bits(result);
  std::vector<Op> given = std::exchange(result.ops, {});
  GraphBuilder builder(result);
  Rewriter rewriter(builder);
  std::map<ValueId, ValueId> renamed;
  auto rename = [&](ValueId& value) {
    if (const auto found = renamed.find(value); found != renamed.end()) value = found->second;
  };

  for (Op& op : given) {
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
