#pragma once

#include "ops/definition.h"

namespace meshwright::ops {

// (table, indices, ...)
struct Embedding : View {
  static constexpr const char* kName = "aten::embedding";
  bool has_sparse_gradient() const { return op.arg<bool>(4); }
};

// (gradient, indices, rows, padding index, ...)
struct EmbeddingBackward : View {
  static constexpr const char* kName = "aten::embedding_dense_backward";
  static constexpr size_t kIndices = 1;
  int64_t skipped_index() const { return op.arg<int64_t>(3); }
  Op skipping(int64_t index) const { return op.with_arg(3, index); }
};

// Any op that looks up, updates or takes the listed rows of one table. On a mesh axis that splits both its table's rows
// and its ids it is routed: each rank sends each of its ids once to the rank that holds the row.
struct RowAccess : View {
  static constexpr size_t kTable = 0;
  static constexpr size_t kIds = 1;

  static bool matches(const Op& op) { return has(op, Trait::kLooksUp); }
  bool adds() const;
  // Its input or output that has a row for each id.
  ValueId rows() const;
};

// The ops of sparse tensors. Among their ids, one that equals the table's count of rows is a gap, and stands for no
// row.

// (table, ids), with zeros for a gap.
struct TakeListedRows : View {
  static constexpr const char* kName = "meshwright::take_rows";
};

// (table, ids, rows)
struct AddListedRows : View {
  static constexpr const char* kName = "meshwright::add_rows";
  static constexpr size_t kRows = 2;
};

// (ids, the table's count of rows) -> (each id once, ascending and then gaps; each id's place among those, or a gap)
struct Distinct : View {
  static constexpr const char* kName = "meshwright::distinct";
  static constexpr double kCost = 40;  // For each id, as in OpDefinition::function_values.
  int64_t rows() const { return op.arg<int64_t>(1); }
};

}  // namespace meshwright::ops
