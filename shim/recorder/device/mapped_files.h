#pragma once

#include <ATen/core/Tensor.h>

#include "client/dispatch/stored.h"

// Finds the file behind a CPU tensor that safetensors or torch.load has mapped, so that the workers can read it.
namespace meshwright {

// A private mapping of a file, from its start. The identity has what was seen before it was mapped. Any thread may call
// these two.
void note_mapping(const c10::Storage& storage, wire::FileIdentityT identity);
// Where the bytes lie in their file. Null if they are few, in no such file, or have been written to in memory.
StoredPtr find_in_file(std::span<const std::byte> bytes, const TensorType& type);

}  // namespace meshwright
