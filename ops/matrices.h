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
  static constexpr const char* kInPlace = "aten::addmm_";
  const Arg& beta() const { return op.args.at(3); }
  const Arg& alpha() const { return op.args.at(4); }
  bool is_scaled() const { return !is_one(beta()) || !is_one(alpha()); }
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

// Either of those two. On a mesh axis that splits both its rows and its groups it is routed: each row goes to the rank
// that holds its group, and its result comes back.
struct Grouped : View {
  static constexpr size_t kGroups = 2;  // The inputs that say which group each row has, and which groups are held.
  static constexpr size_t kHeld = 3;

  static bool matches(const Op& op) { return is<GroupedMatmul>(op) || is<MatmulPerGroup>(op); }
  // Its result then has the groups, and not the rows.
  bool sums_rows() const { return is<MatmulPerGroup>(op); }
  // Nothing for an input without rows.
  std::optional<int> row_dim(size_t input) const;
  // Its inputs and outputs that have rows.
  std::vector<ValueId> row_operands() const;

  // For pieces of its first two inputs.
  int64_t row_flops(const Shape& left, const Shape& right) const {
    return 2 * left[sums_rows() ? 0 : 1] * right.back();
  }
};

}  // namespace meshwright::ops
