#pragma once

#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>

#include "comm/control/message.h"

namespace meshwright {

// For a block that is used once. It leaves no hole, as its pages go straight back to the system.
inline Blob blob_outside_heap(size_t size) {
  void* start = mmap(nullptr, std::max<size_t>(size, 1), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return {std::shared_ptr<void>(start, [size](void* memory) { munmap(memory, std::max<size_t>(size, 1)); }),
          {static_cast<std::byte*>(start), size}};
}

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
