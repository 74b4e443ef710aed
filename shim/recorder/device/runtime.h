#pragma once

namespace meshwright {

// Gives PyTorch the device's allocator, guard and hooks.
void register_runtime();

}  // namespace meshwright
