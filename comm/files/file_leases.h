#pragma once

#include <mutex>
#include <set>

#include "comm/files/user_file.h"

namespace meshwright {

// Read leases on the user's files. Whoever opens one for writing waits until it is let go, or for the kernel's
// fs.lease-break-time at most. Any thread may use them.
class FileLeases {
 public:
  using File = std::shared_ptr<const UserFile>;

  FileLeases() = default;
  FileLeases(const FileLeases&) = delete;
  FileLeases& operator=(const FileLeases&) = delete;
  ~FileLeases() { keep_only({}); }

  // It fails for another user's file, for one that is open for writing, and on most network file systems.
  bool take(const File& file);
  bool hold_up_a_writer() const;
  void keep_only(const std::vector<File>& files);

 private:
  mutable std::mutex mutex_;
  std::set<File> files_;
};

}  // namespace meshwright
