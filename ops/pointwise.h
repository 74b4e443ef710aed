#pragma once

#include "ops/definition.h"

namespace meshwright::ops {

struct Add : View {
  static constexpr const char* kName = "aten::add";
};

// (x, y, alpha)
struct Subtract : View {
  static constexpr const char* kName = "aten::sub.Tensor";
  static bool matches(const Op& op) {
    static const OpName name(kName);
    return op.name == name && op.inputs.size() == 2;
  }
};

}  // namespace meshwright::ops
