#pragma once

#include "worker/offload/offloader.h"

namespace meshwright {

// For an op with offloaded operands, as ops/offloading.h allows. The results that the plan has offloaded are so too.
Kernel offloaded_kernel(const KernelSpec& spec, Offloader& offloader);

}  // namespace meshwright
