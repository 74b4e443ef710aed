#pragma once

#include <malloc.h>

#include <atomic>
#include <cstdint>

namespace meshwright {

// A model passes through the script's process as many blocks of differing sizes. Each leaves a hole in malloc's heap
// that the next may not fit, so the holes are returned to the system from time to time.
class HeapTrimmer {
 public:
  void count(int64_t passed_bytes) {
    if ((untrimmed_ += passed_bytes) < kBytesBetweenTrims) return;
    reset();
    malloc_trim(0);
  }
  void reset() { untrimmed_ = 0; }

 private:
  static constexpr int64_t kBytesBetweenTrims = int64_t{64} << 20;

  std::atomic<int64_t> untrimmed_ = 0;
};

}  // namespace meshwright
