#pragma once

#include <ATen/core/Tensor.h>

// A script that keeps its data set on the device reads `data[i : i + n]` with another `i` in each step. As a slice, the
// offset would be part of the graph, and each step would need a plan of its own. So a narrow window on a value that has
// outlived several runs is gathered instead, from a start that is given anew with each run.
namespace meshwright {

// A quick test of a mesh tensor, which no window fails.
bool may_be_window(const at::Tensor& tensor);
// A copy of a window that is only to be read, outside autograd. Any other mesh tensor is returned as it is.
at::Tensor cut_window(const at::Tensor& tensor);

}  // namespace meshwright
