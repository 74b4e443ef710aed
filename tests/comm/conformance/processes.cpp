#include "tests/comm/conformance/processes.h"

#include <iostream>
#include <list>
#include <thread>

#include "base/error.h"
#include "tests/comm/conformance/fences.h"

namespace meshwright {
namespace {

constexpr const char* kRankVariable = "CONFORMANCE_RANK";

int host_ranks(int ranks, const std::vector<std::string>& words, const Admit& admit) {
  Fences fences;
  std::list<Process> running;
  for (int rank = 0; rank < ranks; ++rank) {
    Command command{words};
    command.words[0] = std::filesystem::read_symlink("/proc/self/exe");
    command.environment[kRankVariable] = std::to_string(rank);
    fences.admit(command);
    if (admit) admit(rank, ranks, command.environment);
    running.emplace_back(command);
  }
  fences.serve();
  for (; !running.empty(); std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    for (auto rank = running.begin(); rank != running.end();) {
      const std::optional<ExitStatus> status = rank->poll();
      require(!status || status->shell_code() == 0, "a rank ", status.value_or(ExitStatus()).describe());
      rank = status ? running.erase(rank) : std::next(rank);
    }
  }
  return 0;
}

}  // namespace

int run_in_processes(int count, char** words, const std::function<void(Rendezvous&, const std::string&)>& body,
                     const Admit& admit) try {
  require(count == 3, "usage: ", words[0], " RANKS WORD");
  const int ranks = std::stoi(words[1]);
  const char* rank = std::getenv(kRankVariable);
  if (rank == nullptr) return host_ranks(ranks, {words, words + count}, admit);
  body(*meet_at_daemons(std::stoi(rank), ranks), words[2]);
  std::_Exit(0);
} catch (const std::exception& error) {
  std::cerr << concat(error.what(), '\n');
  return 1;
}

}  // namespace meshwright
