#include "comm/control/snapshot_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>

#include "base/error.h"

namespace meshwright {

Descriptor open_snapshot(const std::filesystem::path& folder, int64_t snapshot, int file, Access access) {
  const std::filesystem::path path = folder / concat(snapshot, '-', file);
  const int mode = access == Access::kRead ? O_RDONLY : O_WRONLY | O_CREAT;
  Descriptor opened(open(path.c_str(), mode | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR));
  if (!opened.valid()) fail("cannot open ", path.string(), ": ", std::strerror(errno));
  return opened;
}

void remove_snapshots_before(const std::filesystem::path& folder, int64_t snapshot) {
  std::error_code ignored;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(folder, ignored)) {
    if (std::strtoll(file.filename().c_str(), nullptr, 10) < snapshot) std::filesystem::remove(file, ignored);
  }
}

std::filesystem::path scratch_folder() {
  const char* chosen = std::getenv("TMPDIR");
  if (chosen != nullptr && *chosen == '/' && access(chosen, W_OK) == 0) return chosen;
  return access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

}  // namespace meshwright
