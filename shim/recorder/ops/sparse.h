#pragma once

#include <ATen/core/Tensor.h>

// The device's sparse tensors are lists of a table's rows: COO, with one sparse dimension. How many entries remain
// after padding or repeats have gone depends on the data, so the list keeps its length, and has gaps as ops/indexing.h
// describes them. Those are dropped only when the script looks at the list, or takes it off the device.
namespace meshwright {

inline bool is_row_list(const at::Tensor& tensor) { return tensor.is_sparse() && tensor.is_privateuseone(); }

// In place, also for the tensor's shallow copies. It reads their count.
void drop_gaps(const at::Tensor& list);

// The list that this one has taken the place of in a run that has failed, if any.
std::optional<at::Tensor> take_earlier_list(const at::Tensor& list);

}  // namespace meshwright
