#pragma once

#include "kernels/common/philox.h"
#include "kernels/cuda/common.cuh"

// The words are the result, its length, its table within the whole tensor, the key, the digits of a draw, and the
// elements for each thread.
template <class Format, class Real, class Index, bool kNormal>
MESHWRIGHT_ANYWHERE void draw(const int64_t* words) {
  auto* result = reinterpret_cast<typename Format::Stored*>(words[0]);
  Index next = thread_number<Index>() * words[5];
  const Index end = lesser_of<Index>(next + words[5], words[1]);
  while (next < end) {
    const Stretch<Index> stretch = locate(reinterpret_cast<const int64_t*>(words[2]), next);
    const Index count = lesser_of(stretch.length, end - next);
    draw_elements<Real>(words[3], words[4], kNormal, stretch.offset, count,
                        [&](int64_t number, Real value) { result[next + number] = Format::store(value); });
    next += count;
  }
}
