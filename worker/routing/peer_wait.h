#pragma once

#include <atomic>
#include <cstdint>

namespace meshwright {

// While one lives, an op waits for other ranks, and the processor time that its polling takes is no progress.
class PeerWait {
 public:
  PeerWait() { ++changes_; }
  PeerWait(const PeerWait&) = delete;
  PeerWait& operator=(const PeerWait&) = delete;
  ~PeerWait() { ++changes_; }

  // It is odd during a wait. Only the worker's thread waits, and for one thing at a time.
  static int64_t changes() { return changes_; }

 private:
  static inline std::atomic<int64_t> changes_ = 0;
};

}  // namespace meshwright
