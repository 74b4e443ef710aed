#include "base/shared_library.h"

#include <dlfcn.h>

#include "base/error.h"

namespace meshwright {

SharedLibrary::SharedLibrary(const std::filesystem::path& file)
    : handle_(dlopen(file.c_str(), RTLD_NOW | RTLD_GLOBAL)) {
  if (handle_ == nullptr) fail(dlerror());
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(dlerror());
  return address;
}

}  // namespace meshwright
