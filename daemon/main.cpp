#include <malloc.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "daemon/daemon.h"

namespace meshwright {
namespace {

int serve(int argc, char** argv) {
  std::string address = concat(Endpoint{"127.0.0.1"});
  std::string secret_file;
  std::string level = "info";
  CLI::App app("Runs Meshwright's workers on this node, for launchers that know the secret.", "meshwrightd");
  app.add_option("--listen", address, "The only address to bind. Port 0 picks a free one.")
      ->type_name("ADDRESS:PORT")
      ->capture_default_str();
  app.add_option("--secret-file", secret_file, "Default: ~/.config/meshwright/secret, made on first use")
      ->type_name("FILE");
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
  const Daemon daemon(loop, Endpoint::parse(address), secret);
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
