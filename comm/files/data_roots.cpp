#include "comm/files/data_roots.h"

#include <fcntl.h>
#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace meshwright {

namespace {

std::string link_to(const Descriptor& descriptor) { return concat("/proc/self/fd/", descriptor.get()); }

Descriptor open_or_fail(const std::string& name, int flags, const std::filesystem::path& shown) {
  Descriptor opened(open(name.c_str(), flags | O_CLOEXEC));
  if (!opened.valid()) fail("cannot open ", shown.string(), ": ", std::strerror(errno));
  return opened;
}

}  // namespace

// O_PATH does not open the file itself. It is the descriptor that is checked and then used, so no link that is swapped
// in meanwhile can lead elsewhere.
Descriptor DataRoots::locate(const std::filesystem::path& path) const {
  require(!folders_.empty(), "the daemon has no --data-root");
  Descriptor place = open_or_fail(path, O_PATH, path);
  const std::filesystem::path real = std::filesystem::read_symlink(link_to(place));
  auto holds_it = [&](const std::filesystem::path& root) {
    return std::ranges::mismatch(root, real).in1 == root.end();
  };
  require(std::ranges::any_of(folders_, holds_it), path.string(), " is not under a --data-root of the daemon");
  return place;
}

Descriptor DataRoots::open_file(const std::filesystem::path& path) const {
  const Descriptor place = locate(path);
  require(std::filesystem::is_regular_file(link_to(place)), path.string(), " is not a file");
  return open_or_fail(link_to(place), O_RDONLY, path);
}

Descriptor DataRoots::open_folder(const std::filesystem::path& path) const {
  return open_or_fail(link_to(locate(path)), O_RDONLY | O_DIRECTORY, path);
}

}  // namespace meshwright
