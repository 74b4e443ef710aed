#include "launch/provision/slurm.h"

#include <unistd.h>

#include <iostream>

#include <regex>
#include "base/descriptor.h"
#include "base/error.h"
#include "base/process.h"

namespace meshwright {
namespace {

// Nothing where Slurm's programs are missing, as they are in many containers.
std::optional<std::vector<std::string>> ask_scontrol(std::vector<std::string> words) {
  words.insert(words.begin(), "scontrol");
  auto [ours, theirs] = Descriptor::socket_pair();
  std::optional<Process> scontrol;
  try {
    scontrol.emplace(Command{.words = words, .descriptors = {{STDOUT_FILENO, theirs.get()}}});
  } catch (const Error&) {
    return std::nullopt;
  }
  theirs = Descriptor();
  std::vector<std::string> lines(1);
  for (char letter = 0; ours.read_all(std::as_writable_bytes(std::span(&letter, 1)));) {
    if (letter == '\n') {
      lines.emplace_back();
    } else {
      lines.back() += letter;
    }
  }
  std::erase(lines, "");
  const ExitStatus status = scontrol->wait(std::chrono::seconds(5));
  require(status.raw == 0 && !lines.empty(), "`", join(words, " "), "` gives no answer: it ", status.describe());
  return lines;
}

// By host. The job's details have lines such as "Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:h100:4(IDX:0-1,4-5)".
std::map<std::string, int> gpus_of_job(const std::string& job) {
  const std::regex nodes(R"(^\s+Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES(\S+))");
  const std::regex gpus(R"([=,]gpu(?::[^:(]+)?:(\d+)\()");
  std::map<std::string, int> counts;
  const std::vector<std::string> details = ask_scontrol({"--details", "show", "job", job}).value();
  for (const std::string& line : details) {
    std::smatch found;
    if (!std::regex_search(line, found, nodes)) continue;
    int count = 0;
    for (std::sregex_iterator each(found[2].first, found[2].second, gpus), end; each != end; ++each)
      count += std::stoi(each->str(1));
    const std::vector<std::string> hosts = ask_scontrol({"show", "hostnames", found[1]}).value();
    for (const std::string& host : hosts) counts[host] = count;
  }
  return counts;
}

}  // namespace

void adopt_slurm_allocation(JobConfig& config) {
  const char* list = std::getenv("SLURM_JOB_NODELIST");
  const char* job = std::getenv("SLURM_JOB_ID");
  if (list == nullptr || job == nullptr) return;
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  require(tasks == nullptr || std::strtol(tasks, nullptr, 10) <= 1, "srun has started ", tasks == nullptr ? "" : tasks,
          " launchers, and each would train the whole job. Run `meshwright launch` once, without srun: it starts its "
          "daemons on the allocation by itself.");
  if (!config.hosts.empty()) return;
  std::optional<std::vector<std::string>> hosts = ask_scontrol({"show", "hostnames", list});
  if (!hosts) {
    std::cerr << "meshwright: Slurm's scontrol is not on the PATH, so the job runs on this machine alone\n";
    return;
  }
  if (!config.origins.contains("cluster.nodes")) config.nodes = static_cast<int>(hosts->size());
  hosts->resize(std::min<size_t>(hosts->size(), config.nodes));
  std::cerr << concat("meshwright: running on Slurm's ", hosts->size() == 1 ? "node " : "nodes ", join(*hosts), '\n');
  config.slurm_hosts = std::move(*hosts);
  config.slurm_gpus = gpus_of_job(job);
}

}  // namespace meshwright
