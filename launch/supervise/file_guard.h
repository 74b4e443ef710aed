#pragma once

#include <thread>

#include "base/descriptor.h"

namespace meshwright {

// Puts the calling thread, and every process that it starts from now on, behind an Overlay. Linux hands their system
// calls on files to a thread of this object's, so it holds for any language and library. That cannot be undone, and
// once this has gone those calls fail.
class FileGuard {
 public:
  // Throws if the system does not allow it.
  FileGuard();
  FileGuard(const FileGuard&) = delete;
  FileGuard& operator=(const FileGuard&) = delete;

 private:
  std::jthread server_;
  Descriptor lifeline_;  // The server ends when it closes.
};

}  // namespace meshwright
