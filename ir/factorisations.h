#pragma once

#include <algorithm>
#include <array>

#include "ir/graph.h"

namespace meshwright {

// Whether the op's kernel throws for a matrix that it cannot handle, where most of linear algebra returns a code.
// Scripts catch that at the op's line. So a worker gives NaN instead, and the script, which looks for it, then runs the
// op itself for PyTorch's own verdict.
inline bool may_refuse_matrix(const Op& op) {
  constexpr std::array<std::string_view, 9> kFamilies = {
      "aten::_linalg_eigh",     "aten::_linalg_eigvals", "aten::_linalg_svd",
      "aten::linalg_eig",       "aten::linalg_eigvals",  "aten::cholesky",
      "aten::cholesky_inverse", "aten::linalg_polar",    "aten::linalg_matrix_sqrth"};
  return std::ranges::count(kFamilies, op.family()) > 0;
}

}  // namespace meshwright
