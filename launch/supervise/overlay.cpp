#include "launch/supervise/overlay.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <fstream>
#include <optional>

#include <algorithm>
#include <utility>
#include <vector>
#include "base/error.h"

namespace meshwright {
namespace {

namespace fs = std::filesystem;

constexpr int kMostLinks = 40;  // As in Linux.

void expect(bool holds, int otherwise) {
  if (!holds) throw std::system_error(otherwise, std::generic_category());
}

std::optional<struct stat> facts_of(const fs::path& path) {
  struct stat facts {};
  return lstat(path.c_str(), &facts) == 0 ? std::optional(facts) : std::nullopt;
}

// 0 if there is no such file.
mode_t type_of(const fs::path& path) {
  const auto facts = facts_of(path);
  return facts ? facts->st_mode & S_IFMT : 0;
}

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

fs::path rebased(const fs::path& path, const fs::path& from, const fs::path& to) {
  return path == from ? to : to / path.lexically_relative(from);
}

// What a folder holds, as far as it can be read.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != fs::directory_iterator(); at.increment(error))
    entries.push_back(at->path());
  return entries;
}

// A link of /proc's to a pipe or a deleted file names nothing, and the standard streams go where the user sent them.
bool leads_nowhere(const fs::path& link, const fs::path& content) {
  if (!is_within(link, "/proc")) return false;
  const bool is_stream = link.parent_path().filename() == "fd" && std::stoi(link.filename()) <= STDERR_FILENO;
  return is_stream || type_of(link.parent_path() / content) == 0;
}

}  // namespace

Overlay::Overlay() {
  std::string name = fs::canonical(fs::temp_directory_path()) / "meshwright-plan-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("cannot make the folder ", name, ": ", std::strerror(errno));
  root_ = name;
}

Overlay::~Overlay() {
  std::error_code ignored;
  fs::remove_all(root_, ignored);
  for (auto entry = made_.rbegin(); entry != made_.rend(); ++entry) {
    const Path& path = *entry;
    if (type_of(path) == S_IFDIR) {
      for (const Path& inside : entries_of(path)) {
        if (type_of(inside) == S_IFSOCK) unlink(inside.c_str());
      }
      rmdir(path.c_str());
    } else if (spoilt_.contains(path) || is_covered(path)) {
      unlink(path.c_str());
    }
  }
}

bool Overlay::is_hidden(const Path& path) const {
  if (hidden_.empty()) return false;
  return hidden_.contains(path) || (path.has_relative_path() && is_hidden(path.parent_path()));
}

bool Overlay::is_covered(const Path& path) const {
  if (transparent_) return false;
  const mode_t type = type_of(upper(path));
  return is_hidden(path) || (type != 0 && (type != S_IFDIR || type_of(path) != S_IFDIR));
}

bool Overlay::exists(const Path& path) const { return type_of(is_covered(path) ? upper(path) : path) != 0; }

Overlay::Resolved Overlay::resolve(const Path& path, bool follows, pid_t process) const {
  Resolved found{"/"};
  std::deque<Path> names(path.begin(), path.end());
  for (int links = 0; !names.empty();) {
    const Path name = std::move(names.front());
    names.pop_front();
    if (name.empty() || name == ".") continue;
    Path next = name == ".." ? found.path.parent_path() : found.path / name;
    if (next == "/proc/self" || next == "/proc/thread-self") next = concat("/proc/", process);
    // A descriptor may lead into the temporary folder.
    if (next == root_) next = "/";
    const bool covered = is_covered(next);
    found.diverted = found.diverted || covered;
    const Path place = covered ? upper(next) : next;
    const bool is_link = type_of(place) == S_IFLNK && (follows || !names.empty());
    const Path content = is_link ? fs::read_symlink(place) : Path();
    if (!is_link || leads_nowhere(next, content)) {
      found.path = std::move(next);
      continue;
    }
    expect(++links <= kMostLinks, ELOOP);
    names.insert(names.begin(), content.begin(), content.end());
  }
  return found;
}

Overlay::Path Overlay::source(const Path& path) const {
  if (!is_covered(path)) return path;
  const auto facts = facts_of(upper(path));
  expect(facts.has_value(), ENOENT);
  const auto real = borrowed_.find(facts->st_ino);
  return real == borrowed_.end() ? upper(path) : real->second;
}

void Overlay::require_vacant(const Path& path) const {
  expect(!exists(path), EEXIST);
  const mode_t above = type_of(source(path.parent_path()));
  expect(above == S_IFDIR, above == 0 ? ENOENT : ENOTDIR);
}

bool Overlay::may_be_real(const Path& path) const { return !is_covered(path) && !is_covered(path.parent_path()); }

Overlay::Path Overlay::prepare_upper(const Path& path) {
  transparent_ = false;
  fs::create_directories(upper(path).parent_path());
  return upper(path);
}

Overlay::Path Overlay::place_for(const Path& path, bool is_folder) {
  require_vacant(path);
  return (is_folder || !sealed_) && may_be_real(path) ? *made_.insert(path).first : prepare_upper(path);
}

Overlay::Path Overlay::target(const Path& path, int flags) {
  if (!exists(path)) {
    expect((flags & O_CREAT) != 0, ENOENT);
    return place_for(path, false);
  }
  expect((flags & (O_CREAT | O_EXCL)) != (O_CREAT | O_EXCL), EEXIST);
  Path contents = source(path);
  const bool changes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC) != 0;
  const bool is_stored = type_of(contents) == S_IFREG && !is_within(path, "/proc") && !is_within(path, "/sys");
  if (!changes || !is_stored || contents == upper(path) || owns(path)) return contents;
  expect(access(contents.c_str(), W_OK) == 0, EACCES);
  Path copy = prepare_upper(path);
  if (const auto stand_in = facts_of(copy)) borrowed_.erase(stand_in->st_ino);
  if ((flags & O_TRUNC) == 0) {
    fs::copy_file(contents, copy, fs::copy_options::overwrite_existing);
  } else {
    expect(std::ofstream(copy).good(), EIO);
  }
  return copy;
}

bool Overlay::has_changed(const Path& folder) const {
  const auto hidden = hidden_.lower_bound(folder);
  return !transparent_ && (type_of(upper(folder)) != 0 || (hidden != hidden_.end() && is_within(*hidden, folder)));
}

std::map<std::string, unsigned char> Overlay::list(const Path& folder) const {
  std::map<std::string, unsigned char> names;
  for (const Path& entry : entries_of(folder)) {
    if (!is_hidden(entry)) names[entry.filename()] = IFTODT(type_of(entry));
  }
  for (const Path& entry : entries_of(upper(folder))) names[entry.filename()] = IFTODT(type_of(entry));
  return names;
}

void Overlay::erase(const Path& path) {
  transparent_ = false;
  if (const auto facts = facts_of(upper(path))) borrowed_.erase(facts->st_ino);
  fs::remove(upper(path));
  if (type_of(path) != 0) hidden_.insert(path);
}

void Overlay::remove(const Path& path, bool is_folder) {
  expect(exists(path), ENOENT);
  expect((type_of(source(path)) == S_IFDIR) == is_folder, is_folder ? ENOTDIR : EISDIR);
  expect(!is_folder || list(path).empty(), ENOTEMPTY);
  if (!owns(path) || has_changed(path)) return erase(path);
  fs::remove(path);
  made_.erase(path);
}

void Overlay::mirror(const Path& path, const Path& place) {
  const Path contents = source(path);
  const mode_t type = type_of(contents);
  if (type == S_IFDIR) {
    fs::create_directory(place);
    for (const auto& entry : list(path)) mirror(path / entry.first, place / entry.first);
  } else if (type_of(place) != 0) {
    return;
  } else if (type == S_IFLNK) {
    fs::copy_symlink(contents, place);
  } else if (contents == upper(path)) {
    fs::create_hard_link(contents, place);
  } else {
    expect(std::ofstream(place).good(), EIO);
    borrowed_[facts_of(place).value().st_ino] = contents;
  }
}

void Overlay::rename(const Path& from, const Path& to, bool replaces) {
  expect(exists(from), ENOENT);
  if (from == to) return;
  expect(!is_within(to, from), EINVAL);
  if (replaces && exists(to)) remove(to, type_of(source(from)) == S_IFDIR);
  require_vacant(to);
  if (owns(from) && !has_changed(from) && may_be_real(to)) {
    fs::rename(from, to);
    for (auto at = made_.find(from); at != made_.end() && is_within(*at, from); at = made_.erase(at))
      made_.insert(rebased(*at, from, to));
    return;
  }
  mirror(from, prepare_upper(from));
  fs::rename(upper(from), prepare_upper(to));
  erase(from);
}

void Overlay::link(const Path& from, const Path& to) {
  expect(exists(from), ENOENT);
  expect(type_of(source(from)) != S_IFDIR, EPERM);
  require_vacant(to);
  if (owns(from) && may_be_real(to)) return fs::create_hard_link(from, *made_.insert(to).first);
  mirror(from, prepare_upper(to));
}

void Overlay::seal() {
  if (std::exchange(sealed_, true)) return;
  std::error_code ignored;
  for (const Path& process : entries_of("/proc")) {
    for (const Path& descriptor : entries_of(process / "fd")) {
      const Path file = fs::read_symlink(descriptor, ignored);
      const auto mode = facts_of(descriptor);
      if (made_.contains(file) && mode && (mode->st_mode & S_IWUSR) != 0) spoilt_.insert(file);
    }
  }
}

}  // namespace meshwright
