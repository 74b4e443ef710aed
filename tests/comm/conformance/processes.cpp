#include "tests/comm/conformance/processes.h"

#include <iostream>
#include <list>
#include <thread>

#include "daemon/pmix_server.h"
#include "ir/error.h"

namespace meshwright {
namespace {

int host_ranks(int ranks, const std::vector<std::string>& words) {
  const PmixServer server([](const std::string&, const Bytes& part, const PmixServer::Release& all) { all(part); });
  const PmixWorld world(server, "conformance", {.ranks_per_node = ranks, .loopback = true});
  std::list<Process> running;
  for (int rank = 0; rank < ranks; ++rank) {
    Command command{words};
    command.words[0] = std::filesystem::read_symlink("/proc/self/exe");
    world.admit(rank, command.environment);
    running.emplace_back(command);
  }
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

int run_in_processes(int count, char** words, const std::function<void(Rendezvous&, const std::string&)>& body) try {
  require(count == 3, "usage: ", words[0], " RANKS WORD");
  const int ranks = std::stoi(words[1]);
  if (std::getenv("PMIX_RANK") == nullptr) return host_ranks(ranks, {words, words + count});
  body(*meet_at_daemons(ranks), words[2]);
  std::_Exit(0);
} catch (const std::exception& error) {
  std::cerr << concat(error.what(), '\n');
  return 1;
}

}  // namespace meshwright
