#pragma once

#include "comm/collectives/queues.h"
#include "kernels/common/kernel.h"

namespace meshwright {

// Runs one rank's part of a routed op. A rank takes its peers' rows in rounds of a fixed capacity, so its memory does
// not depend on where they go. All ranks along the axis call it together, also those without rows.
class Router {
 public:
  struct Figures {
    int64_t rows = 0;  // That the kernel got.
    int64_t sent_bytes = 0;
  };

  Router(const KernelSpec& spec, int axis, Queues& queues);
  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;
  virtual ~Router() = default;

  // It reaches every rank that this one may exchange rows with.
  std::shared_ptr<const Route> widest_route() const;
  virtual Tensors run(const Kernel& kernel, Tensors& inputs, Scalars scalars) = 0;
  // Of the last run.
  const Figures& figures() const { return figures_; }

 protected:
  // One round's rows, by the place of the peer.
  struct Round {
    std::vector<Run> own;    // Among this rank's rows, in the order of their owners.
    std::vector<Run> taken;  // Among those that it computes.
  };

  const std::vector<int>& ranks() const { return ranks_; }
  // It begins a run. `ends` says where each owner's rows end among this rank's.
  std::vector<Round> agree_on_rounds(const at::Tensor& ends);
  // Sends the round's rows of each tensor to their owners, and gives those that this rank takes.
  Tensors deliver(const Tensors& sorted, const Round& round);
  // The other way, for the results of the rows that it has taken.
  void send_back(const at::Tensor& results, const Round& round, const at::Tensor& into);

  static at::Tensor with_rows(const at::Tensor& model, int64_t rows);

 private:
  // Gives each peer its run of each source's rows, and takes its run of each result's.
  void exchange(const Tensors& sources, const std::vector<Run>& sent, const Tensors& results,
                const std::vector<Run>& received);

  Queues& queues_;
  std::vector<int> ranks_;  // Along the axis.
  int place_;               // This rank's, among them.
  int64_t capacity_;
  Figures figures_;
};

}  // namespace meshwright
