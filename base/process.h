#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace meshwright {

using Environment = std::map<std::string, std::string>;

Environment current_environment();
// A process has several descriptors for each node, and the usual soft limit is 1,024.
void raise_descriptor_limit();
// A program that is installed beside the running one.
std::filesystem::path sibling_program(const char* name);

struct Command {
  std::vector<std::string> words;
  Environment environment = current_environment();
  std::map<int, int> descriptors;  // The child's number for each, and ours.
  int orphan_signal = SIGKILL;     // What the child gets when the thread that started it ends, however it does.
  bool detached = false;           // In its own process group and without standard input, away from the terminal.
};

struct ExitStatus {
  int raw = 0;

  int shell_code() const;        // 128 plus the signal, if one ended it.
  std::string describe() const;  // "was killed by signal 9 (Killed)"
};

// A child, which does not outlive this object.
class Process {
 public:
  explicit Process(const Command& command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  void signal(int number, int value = 0);
  std::optional<ExitStatus> poll();
  // Kills the child if it has not ended within `patience`.
  ExitStatus wait(std::chrono::milliseconds patience);

 private:
  pid_t pid_ = -1;
  int orphan_signal_;
  std::optional<ExitStatus> status_;
};

}  // namespace meshwright
