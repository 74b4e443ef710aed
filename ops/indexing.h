#pragma once

#include "ops/definition.h"

namespace meshwright::ops {

// (table, indices, ...)
struct Embedding : View {
  static constexpr const char* kName = "aten::embedding";
};

// (gradient, indices, rows, padding index, ...)
struct EmbeddingBackward : View {
  static constexpr const char* kName = "aten::embedding_dense_backward";
  static constexpr size_t kIndices = 1;
  int64_t skipped_index() const { return op.arg<int64_t>(3); }
  Op skipping(int64_t index) const { return op.with_arg(3, index); }
};

}  // namespace meshwright::ops
