#include <fcntl.h>
#include <gperftools/malloc_extension.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <iostream>

#include "base/machine.h"
#include "base/process.h"
#include "comm/control/worker_link.h"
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

// One byte at a time, as the rest of the input is to be watched.
Secret read_secret_line() {
  std::string line;
  for (char letter = 0; line.size() < 4096 && read(STDIN_FILENO, &letter, 1) == 1 && letter != '\n';) line += letter;
  return Secret::of(line, "standard input");
}

// The address by which the launcher's machine reaches this one.
std::string reachable_address(const std::string& starter) {
  const char* variable = starter == "ssh" ? "SSH_CONNECTION" : "SLURM_LAUNCH_NODE_IPADDR";
  const char* value = std::getenv(variable);
  require(value != nullptr, variable, " is not set, so the address to listen on is unknown. Give --listen.");
  if (starter != "ssh") return address_towards(value);
  std::string word;  // The client's address and port come first.
  std::istringstream(value) >> word >> word >> word;
  return word;
}

int serve(int argc, char** argv) {
  std::string address = concat(Endpoint{"127.0.0.1"});
  std::string secret_file;
  std::string level = "info";
  std::vector<std::string> op_libraries;
  std::string metrics_address;
  std::string starter;
  Daemon::Options options;
  CLI::App app("Runs Meshwright's workers on this node, for launchers that know the secret.", "meshwrightd");
  app.add_option("--listen", address, "The only address to bind. Port 0 picks a free one.")
      ->type_name("ADDRESS:PORT")
      ->capture_default_str();
  app.add_option("--secret-file", secret_file, "Default: ~/.config/meshwright/secret, made on first use")
      ->type_name("FILE");
  app.add_option("--state-dir", options.state_dir, "For snapshots. Default: $TMPDIR, or /var/tmp")->type_name("DIR");
  app.add_option("--data-root", options.permissions.data_roots, "Let jobs read and write under it. Repeatable")
      ->check(CLI::ExistingDirectory.description(""))
      ->type_name("DIR");
  app.add_flag("--allow-loaders", options.permissions.allows_loaders,
               "Let jobs run their DataLoader workers here, and so any Python, as this user");
  app.add_option("--metrics", metrics_address, "Serve Prometheus metrics there, to anyone who asks")
      ->type_name("ADDRESS:PORT");
  // For one launcher, which gives the secret on standard input, and whose end or silence ends the daemon.
  app.add_option("--started-by", starter)->check(CLI::IsMember({"ssh", "slurm"}))->group("");
  app.add_option("--op-library", op_libraries, "Let workers run its ops: a shared library, or a package. Repeatable")
      ->type_name("FILE|PACKAGE");
  app.add_option("--log-level", level)->check(CLI::IsMember({"debug", "info", "warn", "error"}))->capture_default_str();
  app.set_version_flag("--version", build_name());
  CLI11_PARSE(app, argc, argv);

  spdlog::set_default_logger(spdlog::stderr_logger_mt("meshwrightd"));
  spdlog::set_level(spdlog::level::from_str(level));
  std::signal(SIGPIPE, SIG_IGN);

  EventLoop loop;
  // Slurm warns every process of a job, and the script needs its workers to save. Slurm's SIGKILL follows.
  if (starter == "slurm") {
    for (const int warning : {SIGINT, SIGTERM, SIGUSR1, SIGUSR2}) std::signal(warning, SIG_IGN);
  } else {
    loop.on_signals({SIGINT, SIGTERM}, [&](int) { loop.stop(); });
  }
  raise_descriptor_limit();
  for (std::string& root : options.permissions.data_roots) root = std::filesystem::canonical(root);
  if (const char* owner = std::getenv(kOwnerVariable)) options.owner = owner;
  options.op_libraries = find_op_libraries(op_libraries);
  options.endpoint = Endpoint::parse(address);
  options.serves_once = !starter.empty();
  options.release_memory = [] { MallocExtension::instance()->ReleaseFreeMemory(); };
  Subscription input;
  if (starter.empty()) {
    options.secret = Secret::read(secret_file.empty() ? default_secret_file().string() : secret_file);
  } else {
    options.secret = read_secret_line();
    if (app.count("--listen") == 0) options.endpoint = {reachable_address(starter), 0};
    input = loop.read(Descriptor(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)), [&](std::string_view text) {
      if (text.empty()) loop.stop();
    });
  }
  Daemon daemon(loop, std::move(options));
  Subscription metrics;
  std::string announcement = concat("listening on ", daemon.endpoint());
  if (!metrics_address.empty()) {
    Endpoint endpoint = Endpoint::parse(metrics_address);
    metrics = serve_metrics(loop, endpoint, [&](Metrics& figures) { daemon.publish(figures); });
    announcement += concat("\nmetrics on ", endpoint);
  }
  std::cout << announcement << std::endl;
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
