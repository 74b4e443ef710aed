#pragma once

#include "comm/collectives/queues.h"
#include "kernels/common/kernel.h"

namespace meshwright {

// Makes the copies of a result equal, after each rank has computed its own with atomic additions.
class Copies {
 public:
  Copies(Mesh mesh, int rank, Queues& queues) : mesh_(std::move(mesh)), rank_(rank), queues_(queues) {}

  // Like those that it may take, to be connected with the plan's.
  std::vector<std::shared_ptr<const Route>> routes() const;
  // All ranks that hold a copy call it together, and get that of the first. `piece` must have no gaps.
  void equalise(const Buffer& buffer, const at::Tensor& piece);

 private:
  std::shared_ptr<const Route> sum_along(int axis, const TensorType& type) const;

  Mesh mesh_;
  int rank_;
  Queues& queues_;
};

}  // namespace meshwright
