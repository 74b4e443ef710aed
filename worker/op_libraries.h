#pragma once

#include <set>
#include <string>
#include <vector>

#include "kernels/common/kernel.h"

namespace meshwright {

// Other packages' compiled ops. Their libraries can be large, so they are loaded only once a script asks for an op that
// the worker lacks.
class OpLibraries {
 public:
  explicit OpLibraries(std::vector<std::string> files) : unloaded_(std::move(files)) {}

  // Whether one of them has a kernel for the op, which is named with its overload. Throws if a library cannot be
  // loaded.
  bool provide(const std::string& name, const Target& target);

 private:
  std::vector<std::string> unloaded_;
  std::set<std::string> ops_;  // Theirs.
};

}  // namespace meshwright
