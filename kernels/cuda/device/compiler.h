#pragma once

#include <filesystem>
#include <string>

namespace meshwright {

// Compiles GPU kernels with NVRTC, which needs no GPU, and keeps them on disk. Processes may share the folder. A file
// that is missing, damaged or cannot be written costs only the time to compile.
class KernelCompiler {
 public:
  // A capability of 9.0 is 90. An empty folder keeps nothing.
  KernelCompiler(int capability, std::filesystem::path folder);

  // The machine code. Throws with the compiler's message.
  std::string compile(const std::string& source) const;

 private:
  std::string run_nvrtc(const std::string& source) const;

  std::string architecture_;
  std::filesystem::path folder_;
  std::string context_;  // All else that the machine code depends on.
};

}  // namespace meshwright
