#include "comm/files/shelf_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace meshwright {

namespace {

constexpr std::string_view kSnapshotPrefix = "snapshot-";

}  // namespace

void require_plain_name(const std::string& name) {
  require(!name.empty() && !name.starts_with('.') &&
              name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-.") == std::string::npos,
          "a file's name is malformed");
}

std::filesystem::path shelf_path(const std::filesystem::path& folder, const std::string& name) {
  require_plain_name(name);
  return folder / name;
}

Descriptor open_on_shelf(const std::filesystem::path& folder, const std::string& name, Access access) {
  const std::filesystem::path path = shelf_path(folder, name);
  const int mode = access == Access::kRead ? O_RDONLY : O_RDWR | O_CREAT;
  Descriptor opened(open(path.c_str(), mode | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR));
  if (!opened.valid()) fail("cannot open ", path.string(), ": ", std::strerror(errno));
  return opened;
}

std::string snapshot_name(int64_t snapshot, int rank) { return concat(kSnapshotPrefix, snapshot, '-', rank); }

void remove_snapshots_before(const std::filesystem::path& folder, int64_t snapshot, std::span<const int64_t> except) {
  std::error_code ignored;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = file.filename();
    if (!name.starts_with(kSnapshotPrefix)) continue;
    const int64_t own = std::strtoll(&name[kSnapshotPrefix.size()], nullptr, 10);
    if (own < snapshot && std::ranges::count(except, own) == 0) std::filesystem::remove(file, ignored);
  }
}

std::filesystem::path scratch_folder() {
  const char* chosen = std::getenv("TMPDIR");
  if (chosen != nullptr && *chosen == '/' && access(chosen, W_OK) == 0) return chosen;
  return access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

}  // namespace meshwright
