#include "kernels/cuda/device/compiler.h"

#include <unistd.h>

#include <fstream>

#include "tests/support.h"

namespace meshwright {
namespace {

constexpr const char* kEmptyKernel = "#include \"kernels/cuda/common.cuh\"\nMESHWRIGHT_KERNEL(1) {}\n";

TEST(KernelCompiler, KeepsAKernelForEachGpuAndReplacesADamagedOne) {
  const std::filesystem::path folder = concat(testing::TempDir(), "kernels.", getpid());
  const std::string code = KernelCompiler(80, folder).compile(kEmptyKernel);
  const std::filesystem::path file = *std::filesystem::directory_iterator(folder);
  const auto long_ago = std::filesystem::last_write_time(file) - std::chrono::hours(1);
  std::filesystem::last_write_time(file, long_ago);
  EXPECT_EQ(KernelCompiler(80, folder).compile(kEmptyKernel), code);
  EXPECT_EQ(std::filesystem::last_write_time(file), long_ago);

  const size_t size = std::filesystem::file_size(file);
  std::filesystem::resize_file(file, size - 1);
  EXPECT_EQ(KernelCompiler(80, folder).compile(kEmptyKernel), code);
  EXPECT_EQ(std::filesystem::file_size(file), size);

  EXPECT_NE(KernelCompiler(90, folder).compile(kEmptyKernel), code);
  EXPECT_EQ(std::filesystem::remove_all(folder), 3);
}

TEST(KernelCompiler, NeedsNoFolderThatItCanWriteAndQuotesAMistake) {
  EXPECT_THAT(KernelCompiler(90, "/proc/none").compile(kEmptyKernel), testing::StartsWith("\177ELF"));
  EXPECT_THAT([] { KernelCompiler(90, {}).compile("int x = nothing;"); }, fails_with("\"nothing\" is undefined"));
}

}  // namespace
}  // namespace meshwright
