#pragma once

#include <torch/library.h>

// What the mesh device registers with PyTorch. Each part takes the library of `aten` kernels for the device.
namespace meshwright {

// Installs all of it, once and for good.
void register_device();

// It is never freed, as that would take its kernels away.
torch::Library& new_library(const char* name_space, c10::DispatchKey key);

// Whether an op goes on the tape as it is, and is not first decomposed by PyTorch.
bool is_recorded(const c10::OperatorHandle& op);

void register_autocast();
void register_memory_ops(torch::Library& kernels);
void register_random_ops(torch::Library& kernels);
void register_selections(torch::Library& kernels);
void register_decompositions(torch::Library& kernels);
// `autograd` is for kernels that replace an op above autograd, which then derives their gradients itself.
void register_recurrent_layers(torch::Library& kernels, torch::Library& autograd);
void register_ragged_ops(torch::Library& kernels, torch::Library& autograd);
void register_sparse_ops(torch::Library& kernels, torch::Library& autograd);
void register_attention(torch::Library& kernels, torch::Library& autograd);

}  // namespace meshwright
