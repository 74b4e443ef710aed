#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <set>

namespace meshwright {

// The files as a script sees them under `meshwright plan`: its changes to those that existed lie in a temporary folder,
// and go with this object.
//
// New files are real until the overlay is sealed, so that downloads and caches last. New folders and sockets are always
// real, so that a process can enter or reach them, and are removed again unless a file remains in them.
//
// All paths are absolute, and all but resolve's have been resolved. A failure is a std::system_error with the errno
// that the system would have given.
class Overlay {
 public:
  using Path = std::filesystem::path;

  struct Resolved {
    Path path;
    bool diverted = false;  // The system would not find the same file under the name that was given.
  };

  Overlay();
  Overlay(const Overlay&) = delete;
  Overlay& operator=(const Overlay&) = delete;
  ~Overlay();

  // Whether it still shows just what the system does.
  bool is_transparent() const { return transparent_; }
  // Without `.`, `..` and symbolic links, except that the last name is followed only on request.
  Resolved resolve(const Path& path, bool follows, pid_t process) const;
  // Where the contents lie.
  Path source(const Path& path) const;
  // Where to open it for writing, with those flags of open(2).
  Path target(const Path& path, int flags);
  // Where to make a folder or a symbolic link.
  Path place_for(const Path& path, bool is_folder);
  // Whether the script may change the real thing.
  bool owns(const Path& path) const { return !sealed_ && made_.contains(path) && !is_covered(path); }
  bool has_changed(const Path& folder) const;
  // Each name with its type, as in a dirent.
  std::map<std::string, unsigned char> list(const Path& folder) const;

  void remove(const Path& path, bool is_folder);
  void rename(const Path& from, const Path& to, bool replaces);
  void link(const Path& from, const Path& to);
  // From now on the script may write placeholders, also into the files that it has open.
  void seal();

 private:
  Path upper(const Path& path) const { return root_ / path.relative_path(); }
  bool is_hidden(const Path& path) const;
  // The real thing of that name, if there is one, is not what the script sees.
  bool is_covered(const Path& path) const;
  bool exists(const Path& path) const;
  bool may_be_real(const Path& path) const;
  void require_vacant(const Path& path) const;
  // Makes the folders above it.
  Path prepare_upper(const Path& path);
  // Makes `place`, in the temporary folder, stand for what the script sees at `path`. No contents are copied.
  void mirror(const Path& path, const Path& place);
  void erase(const Path& path);

  Path root_;
  std::set<Path> hidden_;           // With all that is under them.
  std::map<ino_t, Path> borrowed_;  // The real files for which empty ones in the temporary folder stand.
  std::set<Path> made_;             // Real.
  std::set<Path> spoilt_;           // Of those, the ones that may hold placeholders.
  bool sealed_ = false;
  bool transparent_ = true;
};

}  // namespace meshwright
