#include "launch/provision/daemons.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "comm/control/worker_link.h"
#include "launch/provision/daemon_commands.h"

namespace meshwright {
namespace {

// A node may load the program from a slow file system, and Slurm may run a prologue first.
constexpr std::chrono::seconds kAnnouncementLimit{60};
constexpr size_t kMostErrorBytes = 4096;
constexpr std::chrono::seconds kFarewell{2};

bool has_port(const std::string& host) {
  return host.find(':', host.starts_with('[') ? host.find(']') : 0) != std::string::npos;
}

}  // namespace

Daemons::Daemons(EventLoop& loop, const JobConfig& config, const std::filesystem::path& secret_file) : loop_(loop) {
  if (!config.slurm_hosts.empty()) {
    nodes_.resize(config.nodes, {{}, Secret::of(own_secret_, "memory")});
    for (size_t node = 0; node < nodes_.size(); ++node) {
      const std::string& host = config.slurm_hosts[node % config.slurm_hosts.size()];
      start(node, concat("the daemon on ", host, " by srun"), srun_command(config, host), own_secret_);
    }
  } else {
    const std::filesystem::path file = secret_file.empty() ? default_secret_file() : secret_file;
    // A bad file is reported here once, and not by each daemon.
    nodes_.resize(config.nodes, {{}, Secret::read(file)});
    local_ = config.hosts.empty();
    Command command = local_command(config, file);
    command.environment[kOwnerVariable] = owner_;
    for (size_t node = 0; local_ && node < nodes_.size(); ++node) start(node, "a local daemon", command, "");
    if (!local_) use_hosts(config);
  }
  await_announcements();
  for (Started& daemon : started_) daemon.is_offered = true;
}

std::optional<NodeAccess> Daemons::find_again(size_t node) {
  const auto daemon = std::ranges::find(started_, node, &Started::node);
  if (daemon == started_.end()) return nodes_[node];
  if (local_) return std::nullopt;
  if (!daemon->process->poll()) {
    if (daemon->is_offered) daemon->process->signal(SIGTERM);
    return daemon->listens && !std::exchange(daemon->is_offered, true) ? std::optional(nodes_[node]) : std::nullopt;
  }
  start(node, daemon->what, daemon->command, own_secret_);
  started_.erase(daemon);
  return std::nullopt;
}

void Daemons::use_hosts(const JobConfig& config) {
  std::vector<size_t> portless;
  for (size_t node = 0; node < nodes_.size(); ++node) {
    const std::string& host = config.hosts[node];
    nodes_[node].endpoint = Endpoint::parse(host.substr(host.find('@') + 1));
    if (!has_port(host.substr(host.find('@') + 1))) portless.push_back(node);
  }
  const std::vector<Refusal> refusals = knock(portless);
  for (size_t index = 0; index < portless.size(); ++index) {
    if (refusals[index].answered) continue;
    const std::string& host = config.hosts[portless[index]];
    nodes_[portless[index]].secret = Secret::of(own_secret_, "memory");
    start(portless[index], concat("the daemon on ", host, " over ssh"), ssh_command(config, host), own_secret_);
  }
  require(config.op_libraries.empty() || started_.size() == nodes_.size(), config.place_of("cluster.op_libraries"),
          "cluster.op_libraries is for daemons that the launcher starts. Give running ones --op-library.");
}

std::vector<Refusal> Daemons::knock(const std::vector<size_t>& nodes) {
  std::vector<Refusal> refusals(nodes.size());
  size_t answered = 0;
  for (size_t index = 0; index < nodes.size(); ++index) {
    const NodeAccess& node = nodes_[nodes[index]];
    connect(loop_, node.endpoint, node.secret, [&, index](const std::shared_ptr<Channel>&, const Refusal& refusal) {
      refusals[index] = refusal;
      ++answered;
    });
  }
  loop_.run_until([&] { return answered == nodes.size(); });
  return refusals;
}

void Daemons::start(size_t node, std::string what, Command command, const std::string& secret) {
  auto [input, their_input] = Descriptor::socket_pair();
  auto [output, their_output] = Descriptor::socket_pair();
  auto [errors, their_errors] = Descriptor::socket_pair();
  command.descriptors = {{STDOUT_FILENO, their_output.get()}};
  if (!secret.empty()) {
    command.descriptors.insert({{STDIN_FILENO, their_input.get()}, {STDERR_FILENO, their_errors.get()}});
    input.write_all(std::as_bytes(std::span<const char>(secret + '\n')));
  }
  command.orphan_signal = SIGTERM;
  command.detached = true;  // Without a terminal, nothing can prompt.
  auto process = std::make_unique<Process>(command);
  Started& daemon =
      started_.emplace_back(Started{std::move(what), node, std::move(command), std::move(process), std::move(input)});
  daemon.reading_output =
      loop_.read(std::move(output), [this, &daemon](std::string_view text) { hear_output(daemon, text); });
  daemon.reading_errors =
      loop_.read(std::move(errors), [&daemon](std::string_view text) { hear_errors(daemon, text); });
}

// A daemon prints "listening on ADDRESS:PORT". A login script may have printed other things before.
void Daemons::hear_output(Started& daemon, std::string_view text) {
  constexpr std::string_view kAnnouncement = "listening on ";
  daemon.ended = text.empty();
  if (daemon.listens) return;
  daemon.output += text;
  for (size_t end = 0; !daemon.listens && (end = daemon.output.find('\n')) != std::string::npos;
       daemon.output.erase(0, end + 1)) {
    const size_t start = daemon.output.rfind(kAnnouncement, end);
    if (start == std::string::npos) continue;
    try {
      nodes_[daemon.node].endpoint =
          Endpoint::parse(daemon.output.substr(start + kAnnouncement.size(), end - start - kAnnouncement.size()));
      daemon.listens = true;
      daemon.errors.clear();
    } catch (const Error&) {
      continue;
    }
  }
}

void Daemons::hear_errors(Started& daemon, std::string_view text) {
  daemon.errors += text;
  if (daemon.errors.size() > kMostErrorBytes) daemon.errors.erase(0, daemon.errors.size() - kMostErrorBytes);
  for (size_t end = 0; daemon.listens && (end = daemon.errors.find('\n')) != std::string::npos;
       daemon.errors.erase(0, end + 1))
    std::cerr << concat("meshwright: ", daemon.what, ": ", daemon.errors.substr(0, end + 1));
}

void Daemons::await_announcements() {
  loop_.run_until(
      [&] { return std::ranges::all_of(started_, [](const Started& each) { return each.listens || each.ended; }); },
      kAnnouncementLimit);
  if (std::ranges::all_of(started_, &Started::listens)) return;
  loop_.run_until([] { return false; }, kTick);  // For their last words.
  std::vector<std::string> problems;
  for (Started& daemon : started_) {
    if (daemon.listens) continue;
    daemon.errors.erase(daemon.errors.find_last_not_of("\r\n") + 1);
    problems.push_back(concat(daemon.what, " did not start: it ",
                              daemon.ended ? daemon.process->wait(kFarewell).describe()
                                           : concat("was silent for ", kAnnouncementLimit.count(), " s"),
                              daemon.errors.empty() ? "" : ", and said:\n", daemon.errors));
  }
  fail(join(problems, "\nmeshwright: "));
}

// A remote daemon ends in good order when its input does. A signal to srun would kill it outright.
Daemons::~Daemons() {
  for (Started& daemon : started_) {
    daemon.input = Descriptor();
    daemon.reading_errors.reset();
    if (local_) daemon.process->signal(SIGTERM);
  }
  if (!local_) loop_.run_until([&] { return std::ranges::all_of(started_, &Started::ended); }, kFarewell);
  for (Started& daemon : started_) {
    if (!daemon.ended) daemon.process->signal(SIGTERM);
  }
}

}  // namespace meshwright
