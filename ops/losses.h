#pragma once

#include "ops/definition.h"

// Losses, and the steps of a log_softmax along the last dimension, whose rows may be split.
namespace meshwright::ops {

// (x, peak): the sum of exp(x - peak) along the last dimension, which is kept. x may be narrower than the result.
struct SumExp : View {
  static constexpr const char* kName = "meshwright::sum_exp";
};

// (x, peak, log of the sum). x may be narrower than the result.
struct LogSoftmax : View {
  static constexpr const char* kName = "meshwright::log_softmax";
};

// (gradient, log_softmax, sum of the gradient)
struct LogSoftmaxBackward : View {
  static constexpr const char* kName = "meshwright::log_softmax_backward";
};

// (scores, targets, class weights?, reduction, ignored index). Its backward op has the gradient before those.
struct NllLoss : View {
  static constexpr const char* kForward = "aten::nll_loss_forward";
  static constexpr const char* kBackward = "aten::nll_loss_backward";

  // Among the inputs.
  size_t scores() const { return op.inputs.size() > 3 ? 1 : 0; }
  size_t targets() const { return scores() + 1; }
  size_t class_weights() const { return scores() + 2; }
  int64_t reduction() const { return op.arg<int64_t>(scores() + 3); }
  int64_t skipped_index() const { return op.arg<int64_t>(scores() + 4); }
  Op skipping(int64_t index) const { return op.with_arg(scores() + 4, index); }
};

// (log probabilities, padded targets, input lengths, target lengths, blank, zero_infinity): the loss of each sequence.
// Its backward op has the gradient of the losses after the target lengths. ATen's takes lists, which cannot be split.
struct CtcLoss : View {
  static constexpr const char* kForward = "meshwright::ctc_loss";
  static constexpr const char* kBackward = "meshwright::ctc_loss_backward";
};

}  // namespace meshwright::ops
