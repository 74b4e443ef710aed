#pragma once

#include <filesystem>

namespace meshwright {

// A library that only some jobs need, and that a node may therefore lack. It stays loaded.
class SharedLibrary {
 public:
  // Throws with the loader's reason. Its symbols also serve its own plug-ins.
  explicit SharedLibrary(const std::filesystem::path& file);

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  void* handle_;
};

}  // namespace meshwright
