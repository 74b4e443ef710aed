#include "launch/supervise/script_supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include "launch/supervise/file_guard.h"

namespace meshwright {
namespace {

// A signal to the whole group reaches the supervisor at most this long before the launcher's relay of it does.
constexpr std::chrono::milliseconds kSameSignal{500};

int relay_signal() { return SIGRTMIN; }
int orphan_signal() { return SIGRTMIN + 1; }

Command supervisor_command(const std::vector<std::string>& words, Environment environment, bool guards_files) {
  Command command{{sibling_program("meshwright"), guards_files ? kGuardingSupervisorWord : kSupervisorWord},
                  std::move(environment)};
  command.words.insert(command.words.end(), words.begin(), words.end());
  command.orphan_signal = orphan_signal();
  return command;
}

std::vector<pid_t> children() {
  std::vector<pid_t> found;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    std::string line;  // PID (NAME) STATE PARENT ...
    if (!std::getline(std::ifstream(entry.path() / "stat"), line) || line.find(')') == std::string::npos) continue;
    char state = 0;
    pid_t parent = 0;
    std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> parent;
    if (parent == getpid()) found.push_back(std::stoi(line));
  }
  return found;
}

// As each child dies, its own children become the supervisor's.
void end_descendants() {
  for (auto pids = children(); !pids.empty(); pids = children()) {
    for (const pid_t pid : pids) kill(pid, SIGKILL);
    for (const pid_t pid : pids) waitpid(pid, nullptr, 0);
  }
}

// Collects the adopted processes that have ended, and leaves the script to its own handle.
void reap_adopted(pid_t script) {
  for (siginfo_t ended{}; waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0; ended = {}) {
    if (ended.si_pid == 0 || ended.si_pid == script) return;
    waitpid(ended.si_pid, nullptr, 0);
  }
}

}  // namespace

std::vector<int> relayed_signals() {
  std::vector<int> signals = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
  // One that is ignored, as under nohup, stays ignored for the script.
  std::erase_if(signals, [](int signal) {
    struct sigaction current {};
    return sigaction(signal, nullptr, &current) == 0 && current.sa_handler == SIG_IGN;
  });
  return signals;
}

KeptScript::KeptScript(const std::vector<std::string>& words, Environment environment, bool guards_files)
    : supervisor_(supervisor_command(words, std::move(environment), guards_files)) {}

void KeptScript::relay(int signal) { supervisor_.signal(relay_signal(), signal); }

std::optional<int> KeptScript::poll() {
  const std::optional<ExitStatus> status = supervisor_.poll();
  return status ? std::optional(status->shell_code()) : std::nullopt;
}

int supervise_script(const std::vector<std::string>& words, bool guards_files) {
  sigset_t awaited;
  sigemptyset(&awaited);
  for (const int signal : relayed_signals()) sigaddset(&awaited, signal);
  for (const int signal : {SIGCHLD, relay_signal(), orphan_signal()}) sigaddset(&awaited, signal);
  sigprocmask(SIG_BLOCK, &awaited, nullptr);
  prctl(PR_SET_CHILD_SUBREAPER, 1);

  std::optional<FileGuard> guard;
  if (guards_files) guard.emplace();
  Process script(Command{words});
  std::map<int, std::chrono::steady_clock::time_point> delivered_until;
  while (!script.poll()) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&awaited, &info);
    const auto now = std::chrono::steady_clock::now();
    if (signal == orphan_signal()) {
      script.signal(SIGKILL);
    } else if (signal == relay_signal()) {
      if (now > delivered_until[info.si_value.sival_int]) script.signal(info.si_value.sival_int);
    } else if (signal == SIGCHLD) {
      reap_adopted(script.pid());
    } else {
      delivered_until[signal] = now + kSameSignal;
    }
  }
  end_descendants();
  return script.poll()->shell_code();
}

}  // namespace meshwright
