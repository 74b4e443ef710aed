#pragma once

#include "ops/definition.h"

namespace meshwright::ops {

// aten::convolution, or one of its gradients. Those take the arguments of aten::convolution_backward.
struct Convolution : View {
  static constexpr const char* kForward = "aten::convolution";
  static constexpr const char* kInputGrad = "meshwright::convolution_input_grad";
  static constexpr const char* kWeightGrad = "meshwright::convolution_weight_grad";

  bool is_forward() const { return is_aten(op.name); }
  bool is_weight_grad() const { return op.name == OpName(kWeightGrad); }
  const Ints& stride() const { return setting<Ints>(0); }
  const Ints& padding() const { return setting<Ints>(1); }
  const Ints& dilation() const { return setting<Ints>(2); }
  bool transposed() const { return setting<bool>(3); }
  const Ints& output_padding() const { return setting<Ints>(4); }
  int64_t groups() const { return setting<int64_t>(5); }
  // For a gradient: the op of ATen's that computes it, as its first or second result.
  Op in_aten() const;

  int first_setting() const { return is_forward() ? 3 : 4; }
  template <class T>
  const T& setting(int index) const {
    return op.arg<T>(first_setting() + index);
  }
};

}  // namespace meshwright::ops
