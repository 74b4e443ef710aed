#pragma once

#include "ir/plan.h"

// Images whose channels lie innermost. A conversion's two ends are either both so, or both row-major.
namespace meshwright {

// As a model for dense_strides.
inline const Ints kChannelsLast = {4, 1, 3, 2};

// Without gaps. With one pixel or one channel, a buffer is row-major too.
bool is_channels_last(const Buffer& buffer, int micro_batches);
bool moves_channels_last(const Buffer& from, const Buffer& to);
// The ends with their dimensions in the order of memory, and so row-major.
std::pair<Buffer, Buffer> as_stored(Buffer from, Buffer to);

}  // namespace meshwright
