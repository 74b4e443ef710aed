#include "worker/op_libraries.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>

#include "base/error.h"

namespace meshwright {

bool OpLibraries::provide(const std::string& name, const Target& target) {
  if (unloaded_.empty()) return ops_.contains(name) && has_kernel(name, target);
  const std::vector<c10::OperatorName> built_in = c10::Dispatcher::singleton().getAllOpNames();
  // They are built for a process that has imported all of PyTorch, and do not say where its parts are.
  unloaded_.insert(unloaded_.begin(), "libtorch.so");
  for (const std::string& file : std::exchange(unloaded_, {})) {
    if (dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL) == nullptr) fail("cannot load an op library: ", dlerror());
  }
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) ops_.insert(c10::toString(op));
  for (const c10::OperatorName& op : built_in) ops_.erase(c10::toString(op));
  return provide(name, target);
}

}  // namespace meshwright
