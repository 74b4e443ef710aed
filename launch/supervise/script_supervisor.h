#pragma once

#include <string>
#include <vector>

#include "base/process.h"

// The script runs under a small parent, the supervisor, which ends it and all that it started when the launcher goes,
// even by SIGKILL. The supervisor is this same program, run with one of the words below.
namespace meshwright {

constexpr const char* kSupervisorWord = "keep-script";
constexpr const char* kGuardingSupervisorWord = "keep-script-from-files";  // Behind a FileGuard.

// The signals that the launcher passes on to the script.
std::vector<int> relayed_signals();

// The launcher's handle on a script.
class KeptScript {
 public:
  KeptScript(const std::vector<std::string>& words, Environment environment, bool guards_files);

  // The script gets the signal once, even if it was sent to the whole process group, as Ctrl-C is.
  void relay(int signal);
  // The script's exit code, as a shell would give it, once it has ended.
  std::optional<int> poll();

 private:
  Process supervisor_;
};

// The supervisor's main function. Returns the script's exit code.
int supervise_script(const std::vector<std::string>& words, bool guards_files);

}  // namespace meshwright
