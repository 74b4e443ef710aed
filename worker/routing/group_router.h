#pragma once

#include "ops/matrices.h"
#include "worker/routing/router.h"

namespace meshwright {

// Each row of a grouped matmul goes to the rank that holds its group, the kernel runs there, and the result comes back.
class GroupRouter final : public Router {
 public:
  GroupRouter(const KernelSpec& spec, int axis, Queues& queues);

  Tensors run(const Kernel& kernel, Tensors& inputs, Scalars scalars) override;

 private:
  ops::Grouped view_;
  Ints owners_;  // By group: a place. The last is for rows without a group, which go nowhere.
  Shape result_shape_;
};

}  // namespace meshwright
