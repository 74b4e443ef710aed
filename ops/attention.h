#pragma once

#include "ops/definition.h"

namespace meshwright::ops {

// (query, key, value, mask?, causal, scale, dropout, random key) -> (output, logsumexp)
// Its backward op takes the output, the logsumexp and the output's gradient too, and gives three gradients.
struct Attention : View {
  static constexpr const char* kForward = "meshwright::attention";
  static constexpr const char* kBackward = "meshwright::attention_backward";
  enum Input : uint8_t { kQuery, kKey, kValue, kMask, kOutput, kLogSumExp, kGradient };
  static constexpr int kPositions = 2;  // The dimension, in every operand.

  static bool matches(const Op& op) {
    return definition_of(op).work == Work::kAttention && has(op, Trait::kPositional);
  }
  bool is_backward() const { return op.inputs.size() > kOutput; }
  bool causal() const { return op.arg<bool>(4); }
  Op with_causal(bool causal) const { return op.with_arg(4, causal); }
  double scale() const { return op.arg<double>(5); }
  double dropout() const { return op.arg<double>(6); }
  const Arg& random_key() const { return op.args.at(7); }
};

}  // namespace meshwright::ops
