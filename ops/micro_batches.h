#pragma once

#include "ops/definition.h"

// Ops that take values into and out of the micro-batches.
namespace meshwright::ops {

// (x): a micro-batch's slice of x, or as a term of a sum over micro-batches x in the first and zero in the others.
struct EnterMicroBatch : View {
  static constexpr const char* kName = "meshwright::enter_micro_batch";
};

// (x, linear): joins the micro-batches' slices, or accumulates their terms. Only a maximum or minimum is not linear.
struct LeaveMicroBatch : View {
  static constexpr const char* kName = "meshwright::leave_micro_batch";
  bool is_linear() const { return op.arg<bool>(1); }
};

// (a, b, transposed): adds the product, or its transpose, to the sum of the earlier micro-batches'.
struct AccumulateMatmul : View {
  static constexpr const char* kName = "meshwright::accumulate_matmul";
  bool transposed() const { return op.arg<bool>(2); }
};

}  // namespace meshwright::ops
