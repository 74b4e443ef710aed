// The few calls that are needed are declared here, so that a daemon builds without CUDA's headers.
#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <iomanip>

#include "kernels/common/backend_info.h"

namespace meshwright {
namespace {

constexpr int kNoDevice = 100;  // CUDA_ERROR_NO_DEVICE
enum Attribute { kMultiprocessors = 16, kMajor = 75, kMinor = 76, kMapsMemory = 102 };

// It stays loaded, as the driver's threads outlive any use of it.
class NvidiaLibrary {
 public:
  explicit NvidiaLibrary(const char* file) : handle_(dlopen(file, RTLD_NOW | RTLD_LOCAL)) {}

  bool exists() const { return handle_ != nullptr; }
  // 0 for success.
  template <class... Arguments>
  int call(const char* name, Arguments... arguments) const {
    void* function = exists() ? dlsym(handle_, name) : nullptr;
    return function == nullptr ? -1 : reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

 private:
  void* handle_;
};

std::string uuid_text(const std::array<uint8_t, 16>& bytes) {
  std::string text = "GPU";
  for (size_t at = 0; at < bytes.size(); ++at) {
    if (at == 0 || (at >= 4 && at <= 10 && at % 2 == 0)) text += '-';
    text += concat(std::hex, std::setw(2), std::setfill('0'), int{bytes[at]});
  }
  return text;
}

std::optional<int64_t> free_bytes_of(const std::string& uuid) {
  static const NvidiaLibrary nvml("libnvidia-ml.so.1");
  static const bool started = nvml.call("nvmlInit_v2") == 0;
  void* device = nullptr;
  std::array<uint64_t, 3> total_free_used{};
  const bool known = started && nvml.call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device) == 0 &&
                     nvml.call("nvmlDeviceGetMemoryInfo", device, total_free_used.data()) == 0;
  return known ? std::optional<int64_t>(total_free_used[1]) : std::nullopt;
}

// The GPUs that this process may see, as CUDA_VISIBLE_DEVICES has it. It asks the driver if there is one, and opens no
// context, so it takes none of their memory.
class Gpus {
 public:
  Gpus();

  // With the memory that is free now.
  void describe(wire::WelcomeT& facts) const;

 private:
  void survey();

  std::vector<wire::GpuT> gpus_;
  int driver_ = 0;
  std::string lack_;
};

Gpus::Gpus() {
  try {
    survey();
  } catch (const Error& error) {
    gpus_.clear();
    lack_ = error.what();
  }
}

void Gpus::survey() {
  const NvidiaLibrary cuda("libcuda.so.1");
  require(cuda.exists(), "it has no NVIDIA driver (libcuda.so.1)");
  auto check = [&](int result) {
    const char* reason = "an unknown error";
    if (result != 0) cuda.call("cuGetErrorString", result, &reason);
    require(result == 0, "its NVIDIA driver does not answer: ", reason == nullptr ? "an unknown error" : reason);
  };
  const int started = cuda.call("cuInit", 0U);
  int count = 0;
  if (started != kNoDevice) check(started != 0 ? started : cuda.call("cuDeviceGetCount", &count));
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  require(count > 0, "it has no GPU", visible == nullptr ? "" : concat(" with CUDA_VISIBLE_DEVICES='", visible, "'"));
  check(cuda.call("cuDriverGetVersion", &driver_));
  constexpr int kNeeded = MESHWRIGHT_CUDA_MAJOR;
  require(kNeeded > 0, "Meshwright was built there without GPU workers, which need a CUDA build of PyTorch");
  require(driver_ / 1000 >= kNeeded, "its NVIDIA driver runs CUDA ", driver_ / 1000, '.', driver_ % 1000 / 10,
          " at most, but its PyTorch needs CUDA ", kNeeded);

  for (int index = 0; index < count; ++index) {
    int device = 0;
    check(cuda.call("cuDeviceGet", &device, index));
    auto attribute = [&](Attribute which) {
      int value = 0;
      check(cuda.call("cuDeviceGetAttribute", &value, static_cast<int>(which), device));
      return value;
    };
    std::array<char, 256> name{};
    std::array<uint8_t, 16> uuid{};
    size_t bytes = 0;
    check(cuda.call("cuDeviceGetName", name.data(), static_cast<int>(name.size() - 1), device));
    check(cuda.call("cuDeviceGetUuid_v2", uuid.data(), device));
    check(cuda.call("cuDeviceTotalMem_v2", &bytes, device));
    require(attribute(kMapsMemory) != 0, "its ", name.data(), " lacks CUDA's virtual memory management");
    wire::GpuT& gpu = gpus_.emplace_back();
    gpu.id = uuid_text(uuid);
    gpu.name = name.data();
    gpu.capability = 10 * attribute(kMajor) + attribute(kMinor);
    gpu.multiprocessors = attribute(kMultiprocessors);
    gpu.total_bytes = static_cast<int64_t>(bytes);
  }
}

void Gpus::describe(wire::WelcomeT& facts) const {
  facts.driver = driver_;
  facts.lacks_cuda = lack_;
  // NCCL lets two ranks share a GPU only if it takes them to be on different hosts.
  const char* host = std::getenv("NCCL_HOSTID");
  for (wire::GpuT gpu : gpus_) {
    gpu.free_bytes = free_bytes_of(gpu.id).value_or(gpu.total_bytes);
    gpu.id += host == nullptr ? "" : host;
    facts.gpus.push_back(std::make_unique<wire::GpuT>(std::move(gpu)));
  }
}

}  // namespace

BackendInfo cuda_backend() {
  auto probe = [](wire::WelcomeT& facts) {
    static const Gpus gpus;
    gpus.describe(facts);
  };
  return {"cuda", "meshwright-cuda-worker", probe, [](bool tuned) {
            return Capabilities{.fuses = tuned,
                                .channels_last = tuned,
                                .overlaps_recording = true,
                                .matmul_tile = 64,
                                .batched_bytes = 256 << 20,
                                .next_tier = {20e-6, 20e9, 1}};
          }};
}

}  // namespace meshwright
