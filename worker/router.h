#pragma once

#include "comm/collectives/queues.h"
#include "kernels/common/kernel.h"
#include "ops/matrices.h"

namespace meshwright {

// Runs one rank's part of a routed op. Each row goes to the rank that holds its group, the kernel runs there, and the
// row's result comes back. A rank takes its rows in rounds of a fixed capacity, so its memory does not depend on the
// groups. All ranks along the axis call it together, also those without rows.
class Router {
 public:
  struct Figures {
    int64_t rows = 0;  // That the kernel got.
    int64_t sent_bytes = 0;
  };

  Router(const KernelSpec& spec, int axis, Queues& queues);

  // It reaches every rank that this one may exchange rows with.
  std::shared_ptr<const Route> widest_route() const;
  Tensors run(const Kernel& kernel, const Tensors& inputs, Scalars scalars);
  // Of the last run.
  const Figures& figures() const { return figures_; }

 private:
  // One round's rows, by the place of the peer.
  struct Round {
    std::vector<Run> own;    // Among this rank's rows, in the order of their owners.
    std::vector<Run> taken;  // Among those that it computes.
  };

  std::vector<Round> agree_on_rounds(const at::Tensor& ends);
  // Gives each peer its run of each source's rows, and takes its run of each result's.
  void exchange(const Tensors& sources, const std::vector<Run>& sent, const Tensors& results,
                const std::vector<Run>& received);

  ops::Grouped view_;
  Queues& queues_;
  std::vector<int> ranks_;  // Along the axis.
  int place_;               // This rank's, among them.
  int64_t capacity_;
  Ints owners_;  // By group: a place. The last is for rows without a group, which go nowhere.
  Shape result_shape_;
  Figures figures_;
};

}  // namespace meshwright
