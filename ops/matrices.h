#pragma once

#include "ops/definition.h"

namespace meshwright::ops {

// The product of two matrices, and nothing else.
struct PlainMatmul : View {
  static constexpr const char* kName = "aten::mm";
  static bool matches(const Op& op) { return op.name == OpName(kName); }
};

// (bias, a, b, beta, alpha)
struct MatmulWithBias : View {
  static constexpr const char* kName = "aten::addmm";
  bool is_scaled() const { return !is_one(op.args.at(3)) || !is_one(op.args.at(4)); }
};

// Where ATen's grouped matmuls take offsets, which hold for the whole only, these two take a group for each row. So any
// rows can be computed apart.
//
// (x, matrices, the group of each row of x, the group of each matrix): each row times the matrix of its group. A row
// whose group has no matrix gives zeros.
struct GroupedMatmul : View {
  static constexpr const char* kName = "meshwright::grouped_matmul";
};

// (a, b, the group of each row of b, groups): for each of `groups`, the product of its columns of a and rows of b.
struct MatmulPerGroup : View {
  static constexpr const char* kName = "meshwright::matmul_per_group";
};

}  // namespace meshwright::ops
