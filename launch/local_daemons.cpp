#include "launch/local_daemons.h"

#include <sys/socket.h>
#include <unistd.h>

#include "comm/control/descriptor.h"
#include "ir/error.h"

namespace meshwright {
namespace {

// A daemon's first line of output is "listening on ADDRESS:PORT".
Endpoint read_announcement(const Descriptor& output, Process& daemon) {
  const timeval limit{30, 0};
  setsockopt(output.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  std::string line;
  for (char letter = 0; output.read_all(std::as_writable_bytes(std::span(&letter, 1))); line += letter) {
    if (letter == '\n') return Endpoint::parse(line.substr(line.rfind(' ') + 1));
  }
  fail("a local daemon did not start: it ", daemon.wait(std::chrono::seconds(1)).describe());
}

}  // namespace

LocalDaemons::LocalDaemons(int count, const std::filesystem::path& secret_file, const JobConfig& config) {
  std::vector<Descriptor> outputs;
  for (int node = 0; node < count; ++node) {
    auto [ours, theirs] = Descriptor::socket_pair();
    Command command{{sibling_program("meshwrightd"), "--listen", "127.0.0.1:0", "--secret-file", secret_file,
                     "--log-level", "error"}};
    for (const std::string& library : config.op_libraries)
      command.words.insert(command.words.end(), {"--op-library", library});
    if (const auto visible = config.env.find("CUDA_VISIBLE_DEVICES"); visible != config.env.end())
      command.environment[visible->first] = visible->second;
    command.descriptors = {{STDOUT_FILENO, theirs.get()}};
    command.orphan_signal = SIGTERM;
    command.detached = true;
    processes_.emplace_back(command);
    outputs.push_back(std::move(ours));
  }
  auto output = outputs.begin();
  for (Process& daemon : processes_) endpoints_.push_back(read_announcement(*output++, daemon));
}

LocalDaemons::~LocalDaemons() {
  for (Process& daemon : processes_) daemon.signal(SIGTERM);
}

}  // namespace meshwright
