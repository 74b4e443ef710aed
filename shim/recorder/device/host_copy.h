#pragma once

#include <ATen/core/Tensor.h>

#include "comm/control/message.h"

namespace meshwright {

// The elements of a CPU tensor as they are now, row-major, whatever happens to it or to its file afterwards.
// Where it can, this leaves the process holding them once and not twice. With `shares`, a batch goes to shared memory.
Blob copy_from_host(const at::Tensor& host, at::ScalarType dtype, bool shares = false);

}  // namespace meshwright
