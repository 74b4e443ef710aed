#include "comm/files/file_leases.h"

#include <fcntl.h>
#include <algorithm>
#include <csignal>

namespace meshwright {

bool FileLeases::take(const File& file) {
  const std::lock_guard lock(mutex_);
  const int descriptor = file->descriptor().get();
  // A writer is announced by a signal. The usual one would end the process, while this one is ignored.
  if (fcntl(descriptor, F_SETSIG, SIGURG) != 0 || fcntl(descriptor, F_SETLEASE, F_RDLCK) != 0) return false;
  files_.insert(file);
  return true;
}

bool FileLeases::hold_up_a_writer() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(files_,
                             [](const File& file) { return fcntl(file->descriptor().get(), F_GETLEASE) != F_RDLCK; });
}

// Closing a file would not end its lease while a forked child has the descriptor.
void FileLeases::keep_only(const std::vector<File>& files) {
  const std::set kept(files.begin(), files.end());
  const std::lock_guard lock(mutex_);
  std::erase_if(files_, [&](const File& file) {
    if (kept.contains(file)) return false;
    fcntl(file->descriptor().get(), F_SETLEASE, F_UNLCK);
    return true;
  });
}

}  // namespace meshwright
