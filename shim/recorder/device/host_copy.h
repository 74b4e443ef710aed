#pragma once

#include <ATen/core/Tensor.h>

#include "comm/control/message.h"

namespace meshwright {

// The elements of a CPU tensor as they are now, row-major, whatever happens to it or to its file afterwards.
// Where it can, this leaves the process holding them once and not twice. With `shares`, a batch goes to shared memory.
Blob copy_from_host(const at::Tensor& host, at::ScalarType dtype, bool shares = false);
// The elements where they lie, which the result keeps alive. Nothing unless they are all of a storage, and row-major.
std::optional<Blob> borrow_from_host(const at::Tensor& host);
// Whether no page of this part of a private mapping has been written to.
bool mirrors_file(std::span<const std::byte> bytes);

}  // namespace meshwright
