#pragma once

#include <malloc.h>

#include <atomic>
#include <cstddef>

namespace meshwright {

// A model passes through the script's process as many blocks of differing sizes. Each leaves a hole in malloc's heap
// that the next may not fit, so the holes are returned to the system from time to time.
inline void trim_heap_after(size_t passed_bytes) {
  constexpr size_t kBytesBetweenTrims = size_t{64} << 20;
  static std::atomic<size_t> untrimmed = 0;
  if ((untrimmed += passed_bytes) < kBytesBetweenTrims) return;
  untrimmed = 0;
  malloc_trim(0);
}

}  // namespace meshwright
