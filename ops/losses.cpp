#include "ops/losses.h"

#include "ops/decomposer.h"
#include "ops/formula_args.h"
#include "ops/layouts.h"
#include "ops/registry.h"

namespace meshwright::ops {
namespace {

// The values of a loss's `reduction` argument.
constexpr int64_t kReduceNone = 0;
constexpr int64_t kReduceMean = 1;
constexpr int64_t kReduceSum = 2;

const std::vector<Arg> kThreeTensors(3, TensorArg{});

struct NllLossBackward : View {
  static constexpr const char* kName = NllLoss::kBackward;
};

// A mean that is left after decomposing has no factor to split.
ShardingRule nll_loss_rule(const char* unreduced, const char* summed) {
  return [=](B& b) {
    const int64_t reduction = NllLoss{{b.op()}}.reduction();
    if (reduction != kReduceMean) b.einsum(reduction == kReduceNone ? unreduced : summed);
  };
}

// The same op with a sum for its mean. Nothing if it has no mean, or if half precision could not hold the sum.
Replacement summed(Decomposer& d, const Op& op, int reduction_arg) {
  if (op.arg<int64_t>(reduction_arg) != kReduceMean || d.type(op.outputs[0]).dtype == DType::kFloat16) return {};
  return d.copy_of(op.with_arg(reduction_arg, kReduceSum));
}

// For a loss, or its gradient, that is pointwise but for its reduction.
void define_pointwise_loss(Defining loss, int reduction_arg) {
  loss.rule([=](B& b) {
    if (b.op().arg<int64_t>(reduction_arg) != kReduceMean) b.pointwise();
  });
  loss.decomposition(of_reals([=](Decomposer& d, const Op& op) -> Replacement {
    const Replacement sum = summed(d, op, reduction_arg);
    if (!sum) return std::nullopt;
    const int64_t terms = std::max(d.type(op.inputs[0]).elements(), d.type(op.inputs[1]).elements());
    return {{d.divide(sum->front(), static_cast<double>(terms))}};
  }));
}

ValueId unless_ignored(Decomposer& d, ValueId x, ValueId targets, const NllLoss& loss) {
  const ValueId ignored =
      d.emit("aten::eq.Scalar", {TensorArg{}, loss.skipped_index()}, {targets}, {DType::kBool, d.type(targets).shape});
  return d.emit("aten::masked_fill.Scalar", {TensorArg{}, TensorArg{}, int64_t{0}}, {x, ignored}, d.type(x));
}

// Each of `terms` times its target's weight.
ValueId weighted(Decomposer& d, ValueId terms, const NllLoss& loss) {
  const ValueId targets = d.reshape(loss.op.inputs[loss.targets()], d.type(terms).shape);
  const ValueId by_class = loss.op.inputs[loss.class_weights()];
  if (by_class == kNoValue) return unless_ignored(d, terms, targets, loss);
  const ValueId picks = unless_ignored(d, d.cast(targets, DType::kInt64), targets, loss);
  const ValueId weights = d.emit("aten::index.Tensor", {TensorArg{}, TensorListArg{1}}, {by_class, picks},
                                 {d.type(by_class).dtype, d.type(picks).shape});
  return unless_ignored(d, d.binary("aten::mul.Tensor", terms, d.cast(weights, d.type(terms).dtype)), targets, loss);
}

// It comes from the targets alone, so that it is known before the first micro-batch begins.
ValueId total_weight(Decomposer& d, const Op& op) {
  const Shape shape = d.type(op.inputs[1]).rank() == 0 ? Shape{1} : d.type(op.inputs[1]).shape;
  const ValueId ones = d.full(1, {accumulator(d.type(op.outputs[1]).dtype), shape});
  return d.shaped_as(d.sum(weighted(d, ones, {{op}}), {}), op.outputs[1]);
}

// It picks from the scores, so that their log_softmax is never stored.
Replacement cross_entropy(Decomposer& d, const Op& op, const Op& softmax) {
  const auto [scores, peak, log_sum] = std::tuple(softmax.inputs[0], softmax.inputs[1], softmax.inputs[2]);
  auto add = [&](ValueId x, ValueId y) {
    return d.emit("aten::add.Tensor", {TensorArg{}, TensorArg{}, int64_t{1}}, {x, y}, d.type(x));
  };
  const TensorType rows{d.type(scores).dtype, d.type(op.inputs[1]).shape};
  Op pick = op.with_arg(3, kReduceNone);
  pick.inputs = {scores, op.inputs[1], kNoValue};
  pick.outputs = {d.add_value(rows), d.add_value({rows.dtype, {}})};
  d.append(pick);
  const ValueId picked = d.cast(pick.outputs[0], d.type(peak).dtype);
  const ValueId gaps = add(picked, d.reshape(peak, rows.shape));
  const NllLoss loss{{op}};
  const ValueId losses = weighted(d, add(gaps, d.reshape(log_sum, rows.shape)), loss);
  if (loss.reduction() == kReduceNone) return {{losses, d.full(0, d.type(op.outputs[1]))}};
  const ValueId sum = d.shaped_as(d.sum(losses, {}), op.outputs[0]);
  const ValueId total = total_weight(d, op);
  return {{loss.reduction() == kReduceMean ? d.binary("aten::div.Tensor", sum, total) : sum, total}};
}

// In single precision, from before it was rounded to 16 bits if that is known.
ValueId unrounded(Decomposer& d, ValueId x) {
  if (!is_16_bit_real(d.type(x).dtype)) return x;
  const std::optional<Op> cast = d.maker<Cast>(x);
  const bool is_known = cast && d.type(cast->inputs[0]).dtype == DType::kFloat32 &&
                        (d.maker<LogSoftmax>(cast->inputs[0]) || d.maker<NllLossBackward>(cast->inputs[0]));
  return is_known ? cast->inputs[0] : d.cast(x, DType::kFloat32);
}

Replacement nll_loss(Decomposer& d, const Op& op) {
  // Under autocast, cross_entropy rounds its log_softmax to 16 bits and widens it again.
  const std::optional<Op> cast = d.maker<Cast>(op.inputs[0]);
  const bool widens = cast && d.type(op.inputs[0]).dtype == DType::kFloat32;
  const std::optional<Op> softmax = d.maker<LogSoftmax>(
      widens && is_16_bit_real(d.type(cast->inputs[0]).dtype) ? unrounded(d, cast->inputs[0]) : op.inputs[0]);
  if (softmax && d.type(op.inputs[0]).rank() == 2) return cross_entropy(d, op, *softmax);
  Replacement results = summed(d, op, 3);
  if (!results && NllLoss{{op}}.reduction() != kReduceSum) return results;
  const bool mean = results.has_value();
  if (!mean) results = d.copy_of(op);
  (*results)[1] = total_weight(d, op);
  if (mean) (*results)[0] = d.binary("aten::div.Tensor", (*results)[0], (*results)[1]);
  return results;
}

// Whether it runs along the last dimension, and in one type.
bool has_steps(Decomposer& d, const Op& op) {
  const TensorType type = d.type(op.inputs[0]);
  return type.rank() > 0 && dims_of(op.args.at(op.inputs.size()), type.rank()) == Ints{type.rank() - 1} &&
         type == d.type(op.outputs[0]);
}

Replacement log_softmax(Decomposer& d, const Op& op) {
  if (!has_steps(d, op)) return std::nullopt;
  const TensorType type{accumulator(d.type(op.inputs[0]).dtype), d.type(op.inputs[0]).shape};
  const std::optional<Op> cast = d.maker<Cast>(op.inputs[0]);
  const bool widens = cast && type == d.type(op.inputs[0]) && is_16_bit_real(d.type(cast->inputs[0]).dtype);
  const ValueId scores = widens ? cast->inputs[0] : op.inputs[0];
  const ValueId peak = d.cast(d.maximum(scores, {type.rank() - 1}), type.dtype);
  const ValueId sum = d.emit(SumExp::kName, {TensorArg{}, TensorArg{}}, {scores, peak}, d.type(peak));
  const ValueId logs = d.emit(LogSoftmax::kName, kThreeTensors, {scores, peak, d.unary("aten::log", sum)}, type);
  return {{d.shaped_as(logs, op.outputs[0])}};
}

// After a negative log likelihood, each row of the gradient has one element. The result is then one pointwise chain on
// the scores.
Replacement log_softmax_backward(Decomposer& d, const Op& op) {
  constexpr int64_t kMostExactClasses = 1 << 24;
  if (!has_steps(d, op)) return std::nullopt;
  const ValueId gradient = unrounded(d, op.inputs[0]);
  const TensorType type = d.type(gradient);
  auto result = [&](ValueId terms, ValueId logs, ValueId sums) -> Replacement {
    return {{d.shaped_as(d.emit(LogSoftmaxBackward::kName, kThreeTensors, {terms, logs, sums}, type), op.outputs[0])}};
  };
  const std::optional<Op> before = d.maker<NllLossBackward>(gradient);
  if (!before || type.rank() != 2 || type.shape[1] > kMostExactClasses)
    return result(gradient, d.cast(op.inputs[1], type.dtype), d.sum(gradient, {type.rank() - 1}));

  const NllLoss loss{{*before}};
  const Shape column = {type.shape[0], 1};
  ValueId slope = before->inputs[0];
  if (loss.reduction() == kReduceMean) slope = d.binary("aten::div.Tensor", slope, before->inputs.back());
  slope = d.reshape(weighted(d, d.expand(d.unary("aten::neg", slope), {type.shape[0]}), loss), column);
  const ValueId classes = d.cast(d.count_to(type.shape[1]), type.dtype);
  const ValueId wanted = d.reshape(d.cast(before->inputs[loss.targets()], type.dtype), column);
  const ValueId zero = d.full(0, {type.dtype, {}});
  ValueId logs = unrounded(d, op.inputs[1]);
  if (const auto softmax = d.maker<LogSoftmax>(logs)) logs = d.copy_of(*softmax)[0];
  const ValueId is_target =
      d.emit("aten::eq.Tensor", {TensorArg{}, TensorArg{}}, {classes, wanted}, {DType::kBool, type.shape});
  const ValueId sparse = d.emit("aten::where.self", kThreeTensors, {is_target, slope, zero}, type);
  return result(sparse, logs, slope);
}

}  // namespace

void define_losses(Registry& op) {
  op("_softmax _safe_softmax").rule(except(1)).cost(0.5);
  op("_softmax_backward_data").rule(except(2));
  op("_log_softmax").rule(except(1)).decomposition(of_reals(log_softmax)).cost(0.5);
  op("_log_softmax_backward_data").rule(except(2)).decomposition(of_reals(log_softmax_backward)).cost(0.5);
  op(SumExp::kName).rule(einsum("*v,*_->*_")).cost(0.5).traits({kWorthMerging});
  op(LogSoftmax::kName).rule(pointwise).formula(3, [](S& s) { return s[0] - s[1] - s[2]; });
  op(LogSoftmaxBackward::kName)
      .rule(pointwise)
      .formula(3, [](S& s) { return s[0] - s[1].apply(Opcode::kExp) * s[2]; })
      .cost(0.5);

  op(NllLoss::kForward)
      .rule(nll_loss_rule("nc,n,c->n,", "nc,n,c->,"))
      .decomposition(of_reals(nll_loss))
      .traits({kPositional});
  op(NllLoss::kBackward).rule(einsum("n,nc,n,c,->nc")).traits({kPositional});
  op("nll_loss2d_forward").rule(nll_loss_rule("n_hw,nhw,_->nhw,", "n_hw,nhw,_->,")).decomposition(of_reals(nll_loss));
  op("nll_loss2d_backward").rule(einsum("nhw,n_hw,nhw,_,->n_hw"));
  op(CtcLoss::kForward).rule(einsum("_n_,n_,n,n->n")).traits({kFaultsOnZeros});
  op(CtcLoss::kBackward).rule(einsum("_n_,n_,n,n,n->_n_")).traits({kFaultsOnZeros});
  op.containing("ctc_loss").traits({kFaultsOnZeros});

  define_pointwise_loss(op("mse_loss smooth_l1_loss huber_loss soft_margin_loss"), 2);
  define_pointwise_loss(op("mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward"),
                        3);
  define_pointwise_loss(op("binary_cross_entropy"), 3);
  define_pointwise_loss(op("binary_cross_entropy_backward binary_cross_entropy_with_logits"), 4);
}

}  // namespace meshwright::ops
