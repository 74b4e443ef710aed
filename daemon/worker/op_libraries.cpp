#include "daemon/worker/op_libraries.h"

#include <dlfcn.h>

#include "ir/error.h"

namespace meshwright {

bool OpLibraries::provide(const std::string& name, Target target) {
  if (has_kernel(name, target) || unloaded_.empty()) return has_kernel(name, target);
  // They are built for a process that has imported all of PyTorch, and do not say where its parts are.
  unloaded_.insert(unloaded_.begin(), "libtorch.so");
  for (const std::string& file : std::exchange(unloaded_, {})) {
    if (dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL) == nullptr) fail("cannot load an op library: ", dlerror());
  }
  return has_kernel(name, target);
}

}  // namespace meshwright
