#include <malloc.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <iostream>

#include "comm/control/process.h"
#include "daemon/daemon.h"

namespace meshwright {
namespace {

// Each name is a file, or a package beside Meshwright's own, whose ops are in _C*.so by PyTorch's custom.
std::vector<std::string> find_op_libraries(const std::vector<std::string>& names) {
  namespace fs = std::filesystem;
  const fs::path packages = fs::path(sibling_program("meshwrightd")).parent_path().parent_path().parent_path();
  std::vector<std::string> files;
  for (const std::string& name : names) {
    const size_t before = files.size();
    if (fs::is_regular_file(name)) {
      files.push_back(fs::absolute(name));
    } else if (fs::is_directory(packages / name)) {
      for (const fs::path& file : fs::directory_iterator(packages / name)) {
        if (file.filename().string().starts_with("_C") && file.extension() == ".so") files.push_back(file);
      }
    }
    require(files.size() > before, "the op library '", name, "' is neither a file nor a package with a _C*.so in ",
            packages.string());
  }
  return files;
}

int serve(int argc, char** argv) {
  std::string address = concat(Endpoint{"127.0.0.1"});
  std::string secret_file;
  std::string level = "info";
  std::vector<std::string> op_libraries;
  CLI::App app("Runs Meshwright's workers on this node, for launchers that know the secret.", "meshwrightd");
  app.add_option("--listen", address, "The only address to bind. Port 0 picks a free one.")
      ->type_name("ADDRESS:PORT")
      ->capture_default_str();
  app.add_option("--secret-file", secret_file, "Default: ~/.config/meshwright/secret, made on first use")
      ->type_name("FILE");
  app.add_option("--op-library", op_libraries, "Let workers run its ops: a shared library, or a package. Repeatable")
      ->type_name("FILE|PACKAGE");
  app.add_option("--log-level", level)->check(CLI::IsMember({"debug", "info", "warn", "error"}))->capture_default_str();
  app.set_version_flag("--version", build_name());
  CLI11_PARSE(app, argc, argv);

  spdlog::set_default_logger(spdlog::stderr_logger_mt("meshwrightd"));
  spdlog::set_level(spdlog::level::from_str(level));
  std::signal(SIGPIPE, SIG_IGN);
  // Inputs pass through in buffers that should be reused, not mapped and faulted in afresh.
  constexpr int kKeptBytes = 32 << 20;
  mallopt(M_MMAP_THRESHOLD, kKeptBytes);
  mallopt(M_TRIM_THRESHOLD, 4 * kKeptBytes);

  EventLoop loop;
  loop.on_signals({SIGINT, SIGTERM}, [&](int) { loop.stop(); });
  const Secret secret = Secret::read(secret_file.empty() ? default_secret_file().string() : secret_file);
  const Daemon daemon(loop, Endpoint::parse(address), secret, find_op_libraries(op_libraries));
  std::cout << "listening on " << daemon.endpoint() << std::endl;
  loop.run();
  return 0;
}

}  // namespace
}  // namespace meshwright

int main(int argc, char** argv) {
  try {
    return meshwright::serve(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "meshwrightd: " << error.what() << '\n';
    return 1;
  }
}
