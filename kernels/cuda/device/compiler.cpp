#include "kernels/cuda/device/compiler.h"

#include <nvrtc.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <memory>
#include <vector>

#include "base/error.h"

namespace meshwright {
namespace {

namespace fs = std::filesystem;

// Without contraction, a product and a sum round as they do on the CPU.
constexpr std::array kNvrtcOptions = {"--std=c++17", "--fmad=false"};

struct DeviceHeader {
  const char* path;
  const char* text;
};

// The .cuh files, and the headers that they share with the CPU's kernels.
std::vector<DeviceHeader> device_headers() {
  return {
#include "device_headers.inc"
  };
}

void check_nvrtc(nvrtcResult result) {
  require(result == NVRTC_SUCCESS, "NVRTC failed: ", nvrtcGetErrorString(result));
}

std::string digest(std::string_view text) { return concat(std::hex, std::hash<std::string_view>()(text)); }

}  // namespace

KernelCompiler::KernelCompiler(int capability, fs::path folder)
    : architecture_(concat("--gpu-architecture=sm_", capability)), folder_(std::move(folder)) {
  int major = 0;
  int minor = 0;
  check_nvrtc(nvrtcVersion(&major, &minor));
  std::string headers;
  for (const DeviceHeader& header : device_headers()) headers += header.text;
  context_ = concat("meshwright kernel 1, NVRTC ", major, '.', minor, ' ', architecture_, ' ', join(kNvrtcOptions, " "),
                    ' ', digest(headers), '\n');
}

// A file is the context and the source, a line with the code's digest, and the code.
std::string KernelCompiler::compile(const std::string& source) const {
  if (folder_.empty()) return run_nvrtc(source);
  const std::string key = context_ + source;
  const fs::path file = folder_ / (digest(key) + ".kernel");
  const std::string stored = concat(std::ifstream(file, std::ios::binary).rdbuf());
  if (const size_t end = stored.find('\n', key.size()); stored.starts_with(key) && end != std::string::npos) {
    std::string code = stored.substr(end + 1);
    if (stored.substr(key.size(), end - key.size()) == digest(code)) return code;
  }
  std::string code = run_nvrtc(source);
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  const fs::path draft = concat(file.string(), '.', getpid());
  if (std::ofstream(draft, std::ios::binary) << key << digest(code) << '\n' << code << std::flush)
    fs::rename(draft, file, ignored);
  fs::remove(draft, ignored);
  return code;
}

std::string KernelCompiler::run_nvrtc(const std::string& source) const {
  std::vector<const char*> paths;
  std::vector<const char*> texts;
  for (const DeviceHeader& header : device_headers()) {
    paths.push_back(header.path);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  check_nvrtc(nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", static_cast<int>(paths.size()), texts.data(),
                                 paths.data()));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program, nvrtcDestroyProgram);
  std::vector<const char*> options(kNvrtcOptions.begin(), kNvrtcOptions.end());
  options.push_back(architecture_.c_str());
  const nvrtcResult result = nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());

  auto fetch = [&](auto size_of, auto copy) {
    size_t size = 0;
    check_nvrtc(size_of(program, &size));
    std::string bytes(size, '\0');
    check_nvrtc(copy(program, bytes.data()));
    return bytes;
  };
  if (result == NVRTC_SUCCESS) return fetch(nvrtcGetCUBINSize, nvrtcGetCUBIN);
  fail("NVRTC could not compile a kernel with ", architecture_, ": ", nvrtcGetErrorString(result), '\n',
       fetch(nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str());
}

}  // namespace meshwright
