// With this library in LD_PRELOAD, a machine's daemons and GPU workers find the host GPU. Other programs see nothing of
// it. The workers are the installed ones: the host GPU stands in for what they call of CUDA, NCCL and ATen's kernels.
#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>

namespace {

[[gnu::constructor]] void choose(int /*count*/, char** words) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&choose), &self);
  const std::string path = self.dli_fname;
  const std::string folder = path.substr(0, path.rfind('/') + 1);
  const std::string program = program_invocation_short_name;
  if (program == "meshwrightd") dlopen((folder + "libcuda.so.1").c_str(), RTLD_NOW);
  if (program != "meshwright-cuda-worker" && program != "cuda_conformance") return;
  setenv("LD_PRELOAD", (folder + "libcuda.so.1:" + folder + "aten.so").c_str(), /*replace=*/1);
  execv("/proc/self/exe", words);
}

}  // namespace
