#pragma once

#include <condition_variable>
#include <list>
#include <unordered_map>

#include "base/descriptor.h"
#include "base/task_thread.h"
#include "worker/backend.h"

namespace meshwright {

// Writes a snapshot on a thread of its own, straight from the tensors' memory, while the worker goes on. The worker
// must `await` a piece before it overwrites, moves or frees it.
class Saver {
 public:
  using Open = std::function<Descriptor()>;
  // The problem is empty if all was written.
  using Done = std::function<void(double seconds, const std::string& problem)>;

  Saver(Backend& backend, std::function<void()> on_progress)
      : backend_(backend), on_progress_(std::move(on_progress)) {}

  // The pieces go into the file one after another, as they are after the device's work so far.
  void save(Open open, const std::vector<std::span<const std::byte>>& pieces, Done done);
  // Returns once nothing that begins at this address is still to be written. Such a piece goes next.
  void await(const void* address);

 private:
  struct Piece {
    std::span<const std::byte> memory;
    int64_t offset = 0;
  };

  void write_all(const Open& open, const Mark& made);

  Backend& backend_;
  std::function<void()> on_progress_;
  std::atomic<bool> saving_ = false;
  std::mutex mutex_;  // Guards what follows.
  std::condition_variable written_;
  std::list<Piece> queue_;  // The first may be being written.
  std::unordered_multimap<const void*, std::list<Piece>::iterator> unwritten_;
  TaskThread thread_;
};

}  // namespace meshwright
