#pragma once

#include <map>
#include <optional>

#include "base/descriptor.h"
#include "base/task_thread.h"
#include "comm/control/message.h"

namespace meshwright {

// Bytes that are appended, and seldom read again. A thread of its own moves them to a file that has no name. What
// cannot be written stays in memory. One thread at a time may call it.
class Spool {
 public:
  int64_t size() const { return sealed_bytes_ + std::ssize(tail_); }
  // A small one is copied. A large one is held until it has been written.
  void append(const Blob& piece);
  // Within one piece.
  Blob read(int64_t offset, int64_t size) const;
  // Waits while the disk is far behind. Returns why it cannot be written to, if much has piled up for that reason.
  std::optional<std::string> await_disk();

 private:
  void seal(Blob chunk);
  void write(int64_t offset, const Blob& chunk);

  Bytes tail_;
  int64_t sealed_bytes_ = 0;
  Descriptor file_;

  mutable std::mutex mutex_;  // Guards these.
  std::condition_variable written_;
  std::map<int64_t, Blob> unwritten_;  // By offset.
  int64_t waiting_bytes_ = 0;
  int64_t failed_bytes_ = 0;
  std::string problem_;

  TaskThread thread_;
};

}  // namespace meshwright
