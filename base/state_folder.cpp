#include "base/state_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "base/error.h"
#include "base/machine.h"

namespace meshwright {
namespace {

// With the host in it, as locks may not hold between the machines that share a file system.
std::string lock_name() { return "held-on-" + host_name(); }

void sweep(const std::filesystem::path& parent) {
  std::error_code ignored;
  for (const std::filesystem::path& folder : std::filesystem::directory_iterator(parent, ignored)) {
    struct stat facts {};
    if (!folder.filename().string().starts_with("meshwright-") || lstat(folder.c_str(), &facts) != 0 ||
        !S_ISDIR(facts.st_mode) || facts.st_uid != geteuid())
      continue;
    const Descriptor lock(open((folder / lock_name()).c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW));
    if (lock.valid() && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) std::filesystem::remove_all(folder, ignored);
  }
}

}  // namespace

StateFolder::StateFolder(const std::filesystem::path& parent) {
  std::error_code ignored;
  std::filesystem::create_directories(parent, ignored);
  sweep(parent);
  std::string name = std::filesystem::absolute(parent) / "meshwright-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("cannot make a folder in ", parent.string(), ": ", std::strerror(errno));
  path_ = name;
  // The lock gets its name only once it is held.
  lock_ = Descriptor(open((path_ / "unheld").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (flock(lock_.get(), LOCK_EX) == 0) std::filesystem::rename(path_ / "unheld", path_ / lock_name(), ignored);
}

StateFolder::~StateFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace meshwright
