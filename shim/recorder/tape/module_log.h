#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "ir/graph.h"

namespace meshwright {

// Remembers which module made each autograd node. Every thread numbers its own nodes, so the log holds the numbers at
// which a thread changed modules. That covers the nodes of views too, which the recorder never sees being made.
// Any thread may use it.
class ModuleLog {
 public:
  // The oldest changes are forgotten beyond `capacity`.
  explicit ModuleLog(size_t capacity) : capacity_(capacity) {}

  // The thread's nodes from `sequence` on belong to `module`, which may be null.
  void note(uint64_t thread, uint64_t sequence, const Module* module);
  const Module* find(uint64_t thread, uint64_t sequence) const;
  // Forgets what is so many steps old that no backward pass will ask for it. A step without changes does not count.
  void end_step();

 private:
  static constexpr size_t kRememberedSteps = 32;
  using Changes = std::map<std::pair<uint64_t, uint64_t>, const Module*>;

  void keep_newest(size_t count);

  size_t capacity_;
  mutable std::mutex mutex_;
  Changes changes_;
  std::deque<Changes::iterator> by_age_;
  size_t noted_ = 0;
  std::deque<size_t> step_ends_;  // As counts of changes.
};

}  // namespace meshwright
