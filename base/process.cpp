#include "base/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include <sys/resource.h>
#include "base/descriptor.h"
#include "base/error.h"

namespace meshwright {
namespace {

constexpr std::chrono::seconds kPatience{3};

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

// Between fork and exec, where only async-signal-safe calls are allowed. Returns only on failure.
void become(const Command& command, pid_t parent, char** words, char** environment) {
  prctl(PR_SET_PDEATHSIG, command.orphan_signal);
  if (getppid() != parent) return;
  if (command.detached) {
    setsid();
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  }
  for (const auto& [theirs, ours] : command.descriptors) {
    if (dup2(ours, theirs) < 0 || fcntl(theirs, F_SETFD, 0) < 0) return;
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execvpe(words[0], words, environment);
}

}  // namespace

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '=')) environment[std::string(*entry, equals - *entry)] = equals + 1;
  }
  return environment;
}

void raise_descriptor_limit() {
  // Some programs close every number below the limit when they start a child.
  constexpr rlim_t kEnough = 1 << 16;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kEnough));
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::filesystem::path sibling_program(const char* name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

int ExitStatus::shell_code() const { return WIFSIGNALED(raw) ? 128 + WTERMSIG(raw) : WEXITSTATUS(raw); }

std::string ExitStatus::describe() const {
  if (WIFSIGNALED(raw)) return concat("was killed by signal ", WTERMSIG(raw), " (", strsignal(WTERMSIG(raw)), ')');
  return concat("exited with code ", WEXITSTATUS(raw));
}

Process::Process(const Command& command) : orphan_signal_(command.orphan_signal) {
  std::vector<std::string> words = command.words;
  std::vector<std::string> settings;
  for (const auto& [name, value] : command.environment) settings.push_back(concat(name, '=', value));
  std::vector<char*> word_pointers = pointers_to(words);
  std::vector<char*> setting_pointers = pointers_to(settings);

  // The child's end closes on exec, so anything that arrives here is the reason why there was none.
  auto [ours, theirs] = Descriptor::socket_pair();
  const pid_t parent = getpid();
  pid_ = fork();
  if (pid_ < 0) fail("cannot start ", words[0], ": ", std::strerror(errno));
  if (pid_ == 0) {
    become(command, parent, word_pointers.data(), setting_pointers.data());
    const int reason = errno;
    _exit(write(theirs.get(), &reason, sizeof reason) > 0 ? 127 : 126);
  }
  theirs = Descriptor();
  int reason = 0;
  if (ours.read_all(std::as_writable_bytes(std::span(&reason, 1)))) {
    wait(kPatience);
    fail("cannot start ", words[0], ": ", std::strerror(reason));
  }
}

Process::~Process() {
  signal(orphan_signal_);
  wait(kPatience);
}

void Process::signal(int number, int value) {
  if (!poll()) sigqueue(pid_, number, sigval{value});
}

std::optional<ExitStatus> Process::poll() {
  int raw = 0;
  if (!status_ && waitpid(pid_, &raw, WNOHANG) != 0) status_ = {raw};
  return status_;
}

ExitStatus Process::wait(std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!poll()) {
    if (std::chrono::steady_clock::now() > deadline) signal(SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return *status_;
}

}  // namespace meshwright
