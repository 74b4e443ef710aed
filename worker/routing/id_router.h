#pragma once

#include "kernels/common/renumbering.h"
#include "ops/indexing.h"
#include "worker/routing/router.h"

namespace meshwright {

// Each of a rank's ids goes once to the rank that holds its row of the table, however often the batch has it. A
// lookup's row comes back. An update's rows are added up for each id, and go with it.
class IdRouter final : public Router {
 public:
  IdRouter(const KernelSpec& spec, int axis, Queues& queues);

  Tensors run(const Kernel& kernel, Tensors& inputs, Scalars scalars) override;

 private:
  struct Distinct {
    at::Tensor ids;     // Ascending, with any gap last.
    at::Tensor places;  // Of each given id among those.
    at::Tensor ends;    // Of each owner's.
  };

  Distinct find_distinct(const at::Tensor& ids);
  at::Tensor look_up(const Kernel& kernel, Tensors& inputs, Scalars scalars);
  at::Tensor add(const Kernel& kernel, Tensors& inputs, Scalars scalars);

  ops::RowAccess access_;
  bool is_offloaded_;
  Renumbering whole_;  // It only checks the ids.
  Ints last_rows_;     // By place.
};

}  // namespace meshwright
