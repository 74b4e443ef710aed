#pragma once

#include <c10/core/Allocator.h>

// Pinned memory is ordinary memory here, as an upload is a copy.
namespace meshwright {

c10::Allocator* pinned_allocator();
bool is_pinned_block(const void* data);
// On a machine with a GPU, `pin_memory=True` and a non-blocking copy to the CPU ask CUDA's allocator whichever
// accelerator is in use, and that would open a context there. So it is replaced while the stand-in is on.
void replace_cuda_pinning(bool on);

}  // namespace meshwright
