#pragma once

#include <string>
#include <vector>

#include "kernels/kernel.h"

namespace meshwright {

// Other packages' compiled ops. Their libraries can be large, so they are loaded only once a script asks for an op that
// the worker lacks.
class OpLibraries {
 public:
  explicit OpLibraries(std::vector<std::string> files) : unloaded_(std::move(files)) {}

  // Whether the op, named with its overload, has a kernel here. Throws if a library cannot be loaded.
  bool provide(const std::string& name, Target target);

 private:
  std::vector<std::string> unloaded_;
};

}  // namespace meshwright
