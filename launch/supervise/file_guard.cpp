#include "launch/supervise/file_guard.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <fstream>
#include <future>
#include <optional>

#include "base/error.h"
#include "client/dispatch/ticket.h"
#include "launch/supervise/overlay.h"

namespace meshwright {
namespace {

using Path = Overlay::Path;
// What a system call returns. With nothing, Linux makes the call as it is.
using Outcome = std::optional<int64_t>;

constexpr int kNoArg = -1;

[[noreturn]] void refuse(int code) { throw std::system_error(code, std::generic_category()); }

int64_t checked_result(int64_t result) {
  if (result < 0) refuse(errno);
  return result;
}

// The arguments of a system call that name a file: a folder's descriptor, a path, or both.
struct Naming {
  int folder = kNoArg;
  int path = kNoArg;
};

// Serves the system calls of the guarded processes, one at a time.
class CallServer {
 public:
  explicit CallServer(Overlay& overlay, Descriptor listener) : overlay_(overlay), listener_(std::move(listener)) {}

  void serve(const Descriptor& lifeline);

  uint64_t arg(int index) const { return call_.data.args[index]; }
  int number(int index) const { return static_cast<int>(arg(index)); }

  Outcome open(Naming name, int flags, mode_t mode) {
    const bool writes = (flags & (O_ACCMODE | O_CREAT | O_TRUNC)) != 0 && (flags & O_TMPFILE) != O_TMPFILE;
    if (!writes && overlay_.is_transparent()) return std::nullopt;
    const auto [path, diverted] = find(name, (flags & (O_NOFOLLOW | O_EXCL)) == 0);
    std::erase_if(listings_, [&, &opened = path](const auto& entry) {
      return entry.first.first == thread() && entry.second.folder == opened;
    });
    const Path place = writes ? overlay_.target(path, flags) : overlay_.source(path);
    if (place == path && !diverted) return std::nullopt;
    const Descriptor file(static_cast<int>(checked_result(::open(place.c_str(), flags | O_CLOEXEC, mode))));
    seccomp_notif_addfd gift{.id = call_.id,
                             .srcfd = static_cast<uint32_t>(file.get()),
                             .newfd_flags = static_cast<uint32_t>(flags & O_CLOEXEC)};
    return checked_result(ioctl(listener_.get(), SECCOMP_IOCTL_NOTIF_ADDFD, &gift));
  }

  // For a call that changes nothing. `make` repeats it for the path of the file's contents.
  template <class Make>
  Outcome look(Naming name, int flags, Make make) {
    if (overlay_.is_transparent()) return std::nullopt;
    const auto [path, diverted] = find(name, (flags & AT_SYMLINK_NOFOLLOW) == 0);
    return diverted ? Outcome(checked_result(make(overlay_.source(path).c_str()))) : std::nullopt;
  }

  Outcome stat(Naming name, int flags, int result) {
    return look(name, flags, [&](const char* path) { return give<struct stat>(result, path, ::lstat); });
  }

  Outcome statx() {
    auto ask = [&](const char* path, struct statx* facts) {
      return ::statx(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, number(3), facts);
    };
    return look({0, 1}, number(2), [&](const char* path) { return give<struct statx>(4, path, ask); });
  }

  Outcome access(Naming name, int mode, int flags) {
    if (text(name.path) == kSealingPath) overlay_.seal();
    return look(name, flags, [&](const char* path) { return faccessat(AT_FDCWD, path, mode, flags); });
  }

  Outcome read_link(Naming name) {
    return look(name, AT_SYMLINK_NOFOLLOW, [&](const char* path) {
      const std::string content = std::filesystem::read_symlink(path).string().substr(0, arg(name.path + 2));
      return write_to(name.path + 1, std::as_bytes(std::span(content)));
    });
  }

  Outcome list();

  // `make` is as for look, with the path at which the thing is to be made.
  template <class Make>
  Outcome create(Naming name, bool is_folder, Make make) {
    const auto [path, diverted] = find(name, false);
    const Path place = overlay_.place_for(path, is_folder);
    return place == path && !diverted ? std::nullopt : Outcome(checked_result(make(place.c_str())));
  }

  Outcome make_folder(Naming name) {
    return create(name, true, [&](const char* path) { return mkdir(path, number(name.path + 1)); });
  }

  Outcome make_symbolic_link(Naming name) {
    return create(name, false, [&](const char* path) { return symlink(text(0).c_str(), path); });
  }

  Outcome truncate() {
    return checked_result(
        ::truncate(overlay_.target(find({.path = 0}, true).path, O_WRONLY).c_str(), static_cast<off_t>(arg(1))));
  }

  Outcome remove(Naming name, bool is_folder) {
    overlay_.remove(find(name, false).path, is_folder);
    return 0;
  }

  Outcome rename(Naming from, Naming to, int flags) {
    if ((flags & ~RENAME_NOREPLACE) != 0) refuse(EINVAL);
    overlay_.rename(find(from, false).path, find(to, false).path, flags == 0);
    return 0;
  }

  Outcome link(Naming from, Naming to, int flags) {
    overlay_.link(find(from, (flags & AT_SYMLINK_FOLLOW) != 0).path, find(to, false).path);
    return 0;
  }

  // A mode, an owner or a time. Nothing depends on those for as long as a plan takes, so the call only seems to work.
  Outcome set_attribute(Naming name, int flags = 0) {
    const auto [path, diverted] = find(name, (flags & AT_SYMLINK_NOFOLLOW) == 0);
    if (!diverted && overlay_.owns(path)) return std::nullopt;
    struct stat facts {};
    return checked_result(lstat(overlay_.source(path).c_str(), &facts));
  }

 private:
  // What a process has still to read of a folder.
  struct Listing {
    Path folder;
    std::map<std::string, unsigned char> entries;
  };

  pid_t thread() const { return static_cast<pid_t>(call_.pid); }
  void* address(int index) const { return std::bit_cast<void*>(arg(index)); }

  // A read that reaches an unmapped page gives only the parts before the one that does.
  std::string text(int index) const {
    std::string content(PATH_MAX, '\0');
    const size_t first = PATH_MAX - arg(index) % PATH_MAX;
    const iovec ours{content.data(), content.size()};
    const std::array theirs{iovec{address(index), first},
                            iovec{static_cast<char*>(address(index)) + first, PATH_MAX - first}};
    checked_result(process_vm_readv(thread(), &ours, 1, theirs.data(), theirs.size(), 0));
    if (content.find('\0') == std::string::npos) refuse(ENAMETOOLONG);
    return content.erase(content.find('\0'));
  }

  int64_t write_to(int index, std::span<const std::byte> bytes) const {
    const iovec ours{const_cast<std::byte*>(bytes.data()), bytes.size()};
    const iovec theirs{address(index), bytes.size()};
    return checked_result(process_vm_writev(thread(), &ours, 1, &theirs, 1, 0));
  }

  template <class Facts, class Ask>
  int give(int index, const char* path, Ask ask) const {
    Facts facts{};
    checked_result(ask(path, &facts));
    write_to(index, std::as_bytes(std::span(&facts, 1)));
    return 0;
  }

  Overlay::Resolved find(Naming name, bool follows) const {
    const int folder = name.folder == kNoArg ? AT_FDCWD : number(name.folder);
    const Path given = name.path == kNoArg || arg(name.path) == 0 ? "" : text(name.path);
    if (given.empty() && folder == AT_FDCWD) refuse(ENOENT);
    const Path start =
        folder == AT_FDCWD ? concat("/proc/", thread(), "/cwd") : concat("/proc/", thread(), "/fd/", folder);
    return overlay_.resolve(given.empty() ? start : start / given, follows || given.empty(), thread());
  }

  Overlay& overlay_;
  Descriptor listener_;
  seccomp_notif call_{};
  std::map<std::pair<pid_t, int>, Listing> listings_;  // By thread and descriptor.
};

Outcome CallServer::list() {
  if (overlay_.is_transparent()) return std::nullopt;
  const std::pair key(thread(), number(0));
  if (!listings_.contains(key)) {
    const Path folder = find({.folder = 0}, true).path;
    std::string label;
    int64_t position = 0;
    std::ifstream(concat("/proc/", thread(), "/fdinfo/", number(0))) >> label >> position;
    // A listing that Linux has begun is left to it.
    if (position != 0 || !overlay_.has_changed(folder)) return std::nullopt;
    listings_[key] = {folder, overlay_.list(folder)};
  }
  auto& entries = listings_.at(key).entries;
  std::vector<std::byte> records;
  for (auto entry = entries.begin(); entry != entries.end(); entry = entries.erase(entry)) {
    dirent64 record{.d_ino = 1, .d_type = entry->second};
    const size_t length = offsetof(dirent64, d_name) + entry->first.copy(record.d_name, NAME_MAX);
    record.d_reclen = (length / alignof(dirent64) + 1) * alignof(dirent64);
    if (records.size() + record.d_reclen > arg(2)) break;
    const auto bytes = std::as_bytes(std::span(&record, 1)).first(record.d_reclen);
    records.insert(records.end(), bytes.begin(), bytes.end());
  }
  if (records.empty()) listings_.erase(key);
  return write_to(1, records);
}

struct Handler {
  std::vector<const char*> calls;
  Outcome (*handle)(CallServer&);
  int flags = kNoArg;  // With AT_EMPTY_PATH there, the call is about an open file, and needs no guard.
};

const std::vector<Handler>& handlers() {
  using S = CallServer;
  static constexpr Naming kPath{.path = 0};
  static constexpr Naming kAt{0, 1};
  static constexpr int kNoFollow = AT_SYMLINK_NOFOLLOW;
  static const std::vector<Handler> table = {
      {{"open"}, [](S& s) { return s.open(kPath, s.number(1), s.number(2)); }},
      {{"openat"}, [](S& s) { return s.open(kAt, s.number(2), s.number(3)); }},
      {{"creat"}, [](S& s) { return s.open(kPath, O_CREAT | O_WRONLY | O_TRUNC, s.number(1)); }},
      {{"stat"}, [](S& s) { return s.stat(kPath, 0, 1); }},
      {{"lstat"}, [](S& s) { return s.stat(kPath, kNoFollow, 1); }},
      {{"newfstatat"}, [](S& s) { return s.stat(kAt, s.number(3), 2); }, 3},
      {{"statx"}, [](S& s) { return s.statx(); }, 2},
      {{"access"}, [](S& s) { return s.access(kPath, s.number(1), 0); }},
      {{"faccessat"}, [](S& s) { return s.access(kAt, s.number(2), 0); }},
      {{"faccessat2"}, [](S& s) { return s.access(kAt, s.number(2), s.number(3)); }, 3},
      {{"readlink"}, [](S& s) { return s.read_link(kPath); }},
      {{"readlinkat"}, [](S& s) { return s.read_link(kAt); }},
      {{"getdents64"}, [](S& s) { return s.list(); }},
      {{"getxattr", "lgetxattr", "listxattr", "llistxattr"},
       [](S& s) { return s.look(kPath, 0, [](const char*) -> int { refuse(ENOTSUP); }); }},
      {{"mkdir"}, [](S& s) { return s.make_folder(kPath); }},
      {{"mkdirat"}, [](S& s) { return s.make_folder(kAt); }},
      {{"symlink"}, [](S& s) { return s.make_symbolic_link({.path = 1}); }},
      {{"symlinkat"},
       [](S& s) {
         return s.make_symbolic_link({1, 2});
       }},
      {{"truncate"}, [](S& s) { return s.truncate(); }},
      {{"unlink"}, [](S& s) { return s.remove(kPath, false); }},
      {{"rmdir"}, [](S& s) { return s.remove(kPath, true); }},
      {{"unlinkat"}, [](S& s) { return s.remove(kAt, (s.number(2) & AT_REMOVEDIR) != 0); }},
      {{"rename"}, [](S& s) { return s.rename(kPath, {.path = 1}, 0); }},
      {{"renameat"},
       [](S& s) {
         return s.rename(kAt, {2, 3}, 0);
       }},
      {{"renameat2"},
       [](S& s) {
         return s.rename(kAt, {2, 3}, s.number(4));
       }},
      {{"link"}, [](S& s) { return s.link(kPath, {.path = 1}, 0); }},
      {{"linkat"},
       [](S& s) {
         return s.link(kAt, {2, 3}, s.number(4));
       }},
      {{"chmod", "chown", "utime", "utimes", "setxattr", "removexattr"}, [](S& s) { return s.set_attribute(kPath); }},
      {{"lchown", "lsetxattr", "lremovexattr"}, [](S& s) { return s.set_attribute(kPath, kNoFollow); }},
      {{"fchmod", "fchown", "fsetxattr", "fremovexattr"}, [](S& s) { return s.set_attribute({.folder = 0}); }},
      {{"fchmodat", "futimesat"}, [](S& s) { return s.set_attribute(kAt); }},
      {{"utimensat"}, [](S& s) { return s.set_attribute(kAt, s.number(3)); }},
      {{"fchownat"}, [](S& s) { return s.set_attribute(kAt, s.number(4)); }},
      // Their callers take the older ways on a system that lacks them.
      {{"openat2", "fchmodat2", "io_uring_setup"}, [](S&) -> Outcome { refuse(ENOSYS); }},
  };
  return table;
}

// By number. Not every processor has every call.
const std::map<int, const Handler*>& handlers_by_number() {
  static const auto numbered = [] {
    std::map<int, const Handler*> found;
    for (const Handler& handler : handlers()) {
      for (const char* name : handler.calls) {
        if (const int number = seccomp_syscall_resolve_name(name); number >= 0) found[number] = &handler;
      }
    }
    return found;
  }();
  return numbered;
}

void CallServer::serve(const Descriptor& lifeline) {
  std::array watched{pollfd{lifeline.get(), POLLIN}, pollfd{listener_.get(), POLLIN}};
  while (poll(watched.data(), watched.size(), -1) < 0 || watched[0].revents == 0) {
    call_ = {};
    // The caller may have been killed meanwhile.
    if (watched[1].revents == 0 || seccomp_notify_receive(listener_.get(), &call_) != 0) continue;
    seccomp_notif_resp answer{.id = call_.id};
    try {
      const Outcome outcome = handlers_by_number().at(call_.data.nr)->handle(*this);
      answer.val = outcome.value_or(0);
      answer.flags = outcome ? 0 : SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    } catch (const std::system_error& error) {
      answer.error = -error.code().value();
    }
    seccomp_notify_respond(listener_.get(), &answer);
  }
}

Descriptor filter_own_calls() {
  const std::unique_ptr<void, void (*)(void*)> filter(seccomp_init(SCMP_ACT_ALLOW), seccomp_release);
  auto check = [](int result) {
    require(result >= 0,
            "`meshwright plan` cannot keep the script from changing files, as this system does not let it ",
            "supervise system calls (", std::strerror(-result), "). It needs Linux 5.9 or newer, with seccomp.");
    return result;
  };
  for (const auto& [number, handler] : handlers_by_number()) {
    const scmp_arg_cmp has_path{static_cast<unsigned>(handler->flags), SCMP_CMP_MASKED_EQ, AT_EMPTY_PATH, 0};
    check(seccomp_rule_add_array(filter.get(), SCMP_ACT_NOTIFY, number, handler->flags == kNoArg ? 0 : 1, &has_path));
  }
  check(seccomp_load(filter.get()));
  return Descriptor(check(seccomp_notify_fd(filter.get())));
}

}  // namespace

// The server's thread must exist before the filter does, or it would wait for itself.
FileGuard::FileGuard() {
  auto [ours, theirs] = Descriptor::socket_pair();
  lifeline_ = std::move(ours);
  std::promise<Descriptor> listener;
  server_ = std::jthread(
      [overlay = std::make_unique<Overlay>(), given = listener.get_future(), lifeline = std::move(theirs)]() mutable {
        try {
          CallServer(*overlay, given.get()).serve(lifeline);
        } catch (const std::future_error&) {  // There is no filter, and the constructor says why.
        }
        overlay.reset();
      });
  listener.set_value(filter_own_calls());
}

}  // namespace meshwright
