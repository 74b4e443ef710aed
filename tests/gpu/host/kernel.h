#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

// Generated kernels on the host. Its compiler, which HOST_GPU_COMPILER may name, gets the very text that NVRTC does.
// HOST_GPU_FLAGS adds to its options. With HOST_GPU_EDIT=PATTERN=>TEXT, that regular expression is replaced first.
namespace meshwright::host_gpu {

// All else that the machine code depends on.
std::string compiler_settings();
// `files` are by path, and the source has the empty one. Gives a shared library. Throws with the compiler's message.
std::string compile(const std::map<std::string, std::string>& files);

struct Extent {
  unsigned x = 1;
  unsigned y = 1;
};

class HostKernel {
 public:
  explicit HostKernel(std::string_view library);

  size_t words() const { return words_; }
  // Throws if CUDA would refuse it.
  static void check_launch(Extent grid, Extent block);
  // Its blocks and their threads run in a shuffled order, and a thread that waits for the others is a fiber.
  void run(Extent grid, Extent block, std::span<const int64_t> words) const;

 private:
  struct Frame;

  Frame* frame_;
  void (*entry_)(const int64_t*);
  size_t words_;
};

}  // namespace meshwright::host_gpu
