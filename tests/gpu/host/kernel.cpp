#include "tests/gpu/host/kernel.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <numeric>
#include <random>
#include <regex>

#include "base/error.h"

namespace meshwright::host_gpu {
namespace {

namespace fs = std::filesystem;

constexpr size_t kStackBytes = size_t{128} << 10;

// A GPU faults on a misaligned load.
constexpr const char* kOptions =
    "-std=c++17 -O1 -w -shared -fPIC -ffp-contract=off -fno-strict-aliasing -fno-gnu-unique -fno-exceptions "
    "-fvisibility=hidden -fsanitize=alignment -fsanitize-undefined-trap-on-error -pipe ";

constexpr const char* kPrelude = R"(
#define __CUDACC_RTC__
#define __CUDA_ARCH__ 900
#define __device__
#define __global__ __attribute__((noinline))
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(threads)
#define __grid_constant__
#define __shared__ static
#define EXPORT extern "C" __attribute__((visibility("default")))
struct Extent { unsigned x, y; };
struct Frame { Extent grid, block, block_index, thread_index; void (*barrier)(); };
EXPORT Frame frame;
Frame frame;
#define gridDim frame.grid
#define blockDim frame.block
#define blockIdx frame.block_index
#define threadIdx frame.thread_index
#define __syncthreads frame.barrier
#define UNARY(name) \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(log) UNARY(tanh) UNARY(erf) UNARY(cos) UNARY(sin)
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline double pow(double x, double y) { return __builtin_pow(x, y); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
template <class Real>
void atomicAdd(Real* sum, Real term) { *sum += term; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned cvt_rn_bf16x2_f32(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return (value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16) * 0x10001;
}
inline float cvt_f32_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short cvt_rn_f16_f32(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }
#include "kernel.cu"
template <int kCount>
constexpr long count_words(void (*)(Words<kCount>)) { return kCount; }
EXPORT const long words = count_words(run);
EXPORT void enter(const void* given) { run(*static_cast<const Words<words>*>(given)); }
)";

std::string setting(const char* variable, const char* otherwise = "") {
  const char* text = std::getenv(variable);
  return text == nullptr ? otherwise : text;
}

// An instruction in `asm` becomes the function of its name.
std::string for_the_host(std::string text) {
  static const std::regex instruction(R"x(asm\("([\w.]+) [^"]*" : "=\w"\((\w+)\) : "\w"\((\w+)\)\))x");
  for (std::smatch found; text.find("asm(") != std::string::npos && std::regex_search(text, found, instruction);) {
    const std::string name = std::regex_replace(found.str(1), std::regex("\\."), "_");
    text = concat(found.prefix(), found[2], " = ", name, '(', found[3], ')', found.suffix());
  }
  const std::string edit = setting("HOST_GPU_EDIT");
  const size_t arrow = edit.find("=>");
  return edit.empty() ? text : std::regex_replace(text, std::regex(edit.substr(0, arrow)), edit.substr(arrow + 2));
}

std::string contents_of(const fs::path& file) { return concat(std::ifstream(file, std::ios::binary).rdbuf()); }

boost::context::fiber block_scheduler;

}  // namespace

struct HostKernel::Frame {
  Extent grid;
  Extent block;
  Extent block_index;
  Extent thread_index;
  void (*barrier)();
};

std::string compiler_settings() {
  return concat(kOptions, setting("HOST_GPU_FLAGS"), setting("HOST_GPU_EDIT"), kPrelude);
}

std::string compile(const std::map<std::string, std::string>& files) {
  std::string name = fs::temp_directory_path() / "host-gpu-XXXXXX";
  require(mkdtemp(name.data()) != nullptr, "cannot make the folder ", name);
  const fs::path folder = name;
  for (const auto& [path, text] : files) {
    const fs::path file = folder / (path.empty() ? "kernel.cu" : path);
    fs::create_directories(file.parent_path());
    std::ofstream(file) << for_the_host(text);
  }
  std::ofstream(folder / "main.cpp") << kPrelude;
  unsetenv("LD_PRELOAD");
  const int status = std::system(concat("cd '", name, "' && ", setting("HOST_GPU_COMPILER", "c++"), ' ', kOptions,
                                        setting("HOST_GPU_FLAGS"), " -I. main.cpp -o kernel.so 2>log")
                                     .c_str());
  std::string outcome = contents_of(folder / (status == 0 ? "kernel.so" : "log"));
  fs::remove_all(folder);
  require(status == 0, "the host's compiler failed:\n", outcome);
  return outcome;
}

HostKernel::HostKernel(std::string_view library) {
  static int loaded = 0;
  const int file = memfd_create("kernel", MFD_CLOEXEC);
  require(write(file, library.data(), library.size()) == std::ssize(library), "cannot hold a kernel");
  // The loader knows a library by its path, and the descriptor's number will come again.
  const fs::path link = fs::temp_directory_path() / concat("host-gpu-", getpid(), '-', loaded++);
  fs::remove(link);
  fs::create_symlink(concat("/proc/self/fd/", file), link);
  void* handle = dlopen(link.c_str(), RTLD_NOW);
  fs::remove(link);
  close(file);
  if (handle == nullptr) fail(dlerror());
  frame_ = static_cast<Frame*>(dlsym(handle, "frame"));
  entry_ = reinterpret_cast<decltype(entry_)>(dlsym(handle, "enter"));
  words_ = *static_cast<const size_t*>(dlsym(handle, "words"));
  require(words_ * sizeof(int64_t) <= 4096, "a kernel has too many arguments");
  frame_->barrier = [] { block_scheduler = std::move(block_scheduler).resume(); };
}

void HostKernel::check_launch(Extent grid, Extent block) {
  require(block.x * block.y == 256 && grid.x > 0 && grid.x <= INT32_MAX && grid.y > 0 && grid.y <= UINT16_MAX,
          "a launch is beyond CUDA's limits");
}

void HostKernel::run(Extent grid, Extent block, std::span<const int64_t> words) const {
  using boost::context::fiber;
  static std::mutex one_at_a_time;
  static boost::context::pooled_fixedsize_stack stacks(kStackBytes, 256);
  static std::minstd_rand random;
  const std::lock_guard lock(one_at_a_time);
  auto shuffled = [](Extent extent) {
    std::vector<Extent> all;
    for (unsigned number = 0; number < extent.x * extent.y; ++number)
      all.push_back({number % extent.x, number / extent.x});
    std::ranges::shuffle(all, random);
    return all;
  };
  frame_->grid = grid;
  frame_->block = block;
  const std::vector<Extent> threads = shuffled(block);
  for (const Extent index : shuffled(grid)) {
    frame_->block_index = index;
    // A fiber takes one thread after another, until one comes to a barrier.
    auto next = threads.begin();
    auto take_threads = [&](fiber&& caller) {
      block_scheduler = std::move(caller);
      while (next != threads.end()) {
        frame_->thread_index = *next++;
        entry_(words.data());
      }
      return std::move(block_scheduler);
    };
    std::vector<std::pair<Extent, fiber>> waiting;
    while (next != threads.end()) {
      fiber rest = fiber(std::allocator_arg, stacks, take_threads).resume();
      if (rest) waiting.emplace_back(frame_->thread_index, std::move(rest));
    }
    while (!waiting.empty()) {
      if (random() % 2 == 0) std::ranges::reverse(waiting);
      for (auto& [thread, rest] : waiting) {
        frame_->thread_index = thread;
        rest = std::move(rest).resume();
      }
      std::erase_if(waiting, [](const auto& entry) { return !entry.second; });
    }
  }
}

}  // namespace meshwright::host_gpu
