#include "launch/slurm.h"

#include <unistd.h>

#include <iostream>

#include "comm/control/descriptor.h"
#include "comm/control/process.h"
#include "ir/error.h"

namespace meshwright {
namespace {

// Nothing where Slurm's programs are missing, as they are in many containers.
std::optional<std::vector<std::string>> expand_host_list(const std::string& list) {
  auto [ours, theirs] = Descriptor::socket_pair();
  std::optional<Process> scontrol;
  try {
    scontrol.emplace(
        Command{.words = {"scontrol", "show", "hostnames", list}, .descriptors = {{STDOUT_FILENO, theirs.get()}}});
  } catch (const Error&) {
    return std::nullopt;
  }
  theirs = Descriptor();
  std::vector<std::string> hosts(1);
  for (char letter = 0; ours.read_all(std::as_writable_bytes(std::span(&letter, 1)));) {
    if (letter == '\n') {
      hosts.emplace_back();
    } else {
      hosts.back() += letter;
    }
  }
  std::erase(hosts, "");
  const ExitStatus status = scontrol->wait(std::chrono::seconds(5));
  require(status.raw == 0 && !hosts.empty(), "scontrol cannot list Slurm's nodes '", list, "': it ", status.describe());
  return hosts;
}

}  // namespace

void adopt_slurm_allocation(JobConfig& config) {
  const char* list = std::getenv("SLURM_JOB_NODELIST");
  if (list == nullptr || std::getenv("SLURM_JOB_ID") == nullptr) return;
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  require(tasks == nullptr || std::strtol(tasks, nullptr, 10) <= 1, "srun has started ", tasks == nullptr ? "" : tasks,
          " launchers, and each would train the whole job. Run `meshwright launch` once, without srun: it starts its "
          "daemons on the allocation by itself.");
  if (!config.hosts.empty()) return;
  std::optional<std::vector<std::string>> hosts = expand_host_list(list);
  if (!hosts) {
    std::cerr << "meshwright: Slurm's scontrol is not on the PATH, so the job runs on this machine alone\n";
    return;
  }
  if (!config.origins.contains("cluster.nodes")) config.nodes = static_cast<int>(hosts->size());
  hosts->resize(std::min<size_t>(hosts->size(), config.nodes));
  std::cerr << concat("meshwright: running on Slurm's ", hosts->size() == 1 ? "node " : "nodes ", join(*hosts), '\n');
  config.slurm_hosts = std::move(*hosts);
}

}  // namespace meshwright
