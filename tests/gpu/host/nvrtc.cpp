// The real NVRTC compiles each kernel too, but the machine code is the host's: its size, and then a shared library.
#include <dlfcn.h>
#include <nvrtc.h>

#include <cstring>
#include <iostream>

#include "tests/gpu/host/kernel.h"

#define REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name))

namespace {

// Of the thread's latest program.
thread_local std::map<std::string, std::string> program_files;
thread_local std::string program_code;

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

// So that the kernels' cache keeps these apart from a real GPU's.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  const nvrtcResult result = REAL(nvrtcVersion)(major, minor);
  *minor ^= static_cast<int>(std::hash<std::string>()(meshwright::host_gpu::compiler_settings()));
  return result;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name, int count,
                               const char* const* texts, const char* const* paths) {
  program_files = {{"", source}};
  for (int index = 0; index < count; ++index) program_files[paths[index]] = texts[index];
  return REAL(nvrtcCreateProgram)(program, source, name, count, texts, paths);
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram, size_t* size) try {
  program_code = meshwright::host_gpu::compile(program_files);
  *size = sizeof(size_t) + program_code.size();
  return NVRTC_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram, char* code) {
  const size_t size = program_code.size();
  std::memcpy(code, &size, sizeof size);
  program_code.copy(code + sizeof size, size);
  return NVRTC_SUCCESS;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
