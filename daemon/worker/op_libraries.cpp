#include "daemon/worker/op_libraries.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>

#include "ir/error.h"

namespace meshwright {
namespace {

bool has_kernel(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  const auto op =
      c10::Dispatcher::singleton().findSchema({name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
  return op && op->hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
}

}  // namespace

bool OpLibraries::provide(const std::string& name) {
  if (has_kernel(name) || unloaded_.empty()) return has_kernel(name);
  // They are built for a process that has imported all of PyTorch, and do not say where its parts are.
  unloaded_.insert(unloaded_.begin(), "libtorch.so");
  for (const std::string& file : std::exchange(unloaded_, {})) {
    if (dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL) == nullptr) fail("cannot load an op library: ", dlerror());
  }
  return has_kernel(name);
}

}  // namespace meshwright
