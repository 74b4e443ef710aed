#include "kernels/cpu/verdicts.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <ctime>

namespace meshwright::verdicts {
namespace {

// Jobs that follow each other sooner round alike, and do not time the kernels again.
constexpr time_t kDoubtfulSeconds = 3600;

void drop_doubtful() {
  namespace fs = std::filesystem;
  std::error_code error;
  std::error_code ignored;
  for (fs::recursive_directory_iterator entry(folder(), error), end; !error && entry != end; entry.increment(error)) {
    struct stat facts {};
    if (fs::read_symlink(*entry, ignored).parent_path() == kDoubtful && lstat(entry->path().c_str(), &facts) == 0 &&
        std::time(nullptr) - facts.st_mtime > kDoubtfulSeconds)
      fs::remove(*entry, ignored);
  }
}

}  // namespace

Descriptor hold() {
  std::error_code ignored;
  std::filesystem::create_directories(folder(), ignored);
  Descriptor lock(open(folder().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) drop_doubtful();
  flock(lock.get(), LOCK_SH);
  return lock;
}

}  // namespace meshwright::verdicts
