#pragma once

#include <span>

#include "ir/tensor_type.h"

namespace meshwright {

// Channels, height and width. A grey image has one channel, and any other three. Both throw with libjpeg's reason.
Shape jpeg_shape(std::span<const std::byte> file);
// Into [height, width, channels], for either number of channels.
void decode_jpeg(std::span<const std::byte> file, int64_t channels, std::span<std::byte> into);

}  // namespace meshwright
