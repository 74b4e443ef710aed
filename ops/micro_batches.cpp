#include "ops/micro_batches.h"

#include "ops/registry.h"

namespace meshwright::ops {
namespace {

void leave_micro_batch(B& b) {
  b.pointwise();
  if (LeaveMicroBatch{{b.op()}}.is_linear()) b.linear({{0}});
}

}  // namespace

void define_micro_batches(Registry& op) {
  op(EnterMicroBatch::kName).rule(einsum("*->*", {{0}})).traits({kCrossesMicroBatches, kPositional, kSpelledBySizes});
  op(LeaveMicroBatch::kName)
      .rule(leave_micro_batch)
      .traits({kCrossesMicroBatches, kAccumulates, kPositional, kSpelledBySizes, kNoScratch});
  op(AccumulateMatmul::kName)
      .work(Work::kMatmul)
      .traits({kCrossesMicroBatches, kAccumulates, kPositional, kAnyStrides});
}

}  // namespace meshwright::ops
