#include "launch/provision/daemon_commands.h"

#include <algorithm>
#include <array>
#include "base/error.h"
#include "comm/control/worker_link.h"

namespace meshwright {
namespace {

std::vector<std::string> daemon_options(const JobConfig& config) {
  std::vector<std::string> words = {"--log-level", "error"};
  for (const std::string& library : config.op_libraries) words.insert(words.end(), {"--op-library", library});
  if (config.state_dir) words.insert(words.end(), {"--state-dir", *config.state_dir});
  return words;
}

// cluster.daemon_command is the user's own shell text. All else is quoted.
std::string remote_text(const JobConfig& config, const char* starter) {
  std::string text = config.daemon_command.value_or("exec " + shell_word(sibling_program("meshwrightd")));
  if (const auto visible = config.env.find("CUDA_VISIBLE_DEVICES"); visible != config.env.end())
    text = concat("export ", visible->first, '=', shell_word(visible->second), "; ", text);
  for (const char* name : {kLibraryPathVariable, kPythonVariable}) {
    if (const char* value = std::getenv(name); value != nullptr && !config.daemon_command)
      text = concat("export ", name, '=', shell_word(value), "; ", text);
  }
  text += concat(" --started-by ", starter);
  for (const std::string& word : daemon_options(config)) text += ' ' + shell_word(word);
  return text;
}

}  // namespace

std::string shell_word(const std::string& text) {
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return word + '\'';
}

Command local_command(const JobConfig& config, const std::filesystem::path& secret_file) {
  Command command{daemon_options(config)};
  command.words.insert(command.words.begin(),
                       {sibling_program("meshwrightd"), "--listen", "127.0.0.1:0", "--secret-file", secret_file});
  if (const auto visible = config.env.find("CUDA_VISIBLE_DEVICES"); visible != config.env.end())
    command.environment[visible->first] = visible->second;
  return command;
}

Command ssh_command(const JobConfig& config, const std::string& host) {
  Command command{config.ssh};
  std::string destination = host;
  std::erase_if(destination, [](char letter) { return letter == '[' || letter == ']'; });
  command.words.insert(command.words.end(), {"-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15", "--", destination,
                                             remote_text(config, "ssh")});
  return command;
}

// The daemon gets the job's whole share of the node, beside any step that the launcher itself is part of.
Command srun_command(const JobConfig& config, const std::string& host) {
  Command command{{"srun", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--nodelist=" + host, "--overlap",
                   "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--quiet", "--job-name=meshwrightd",
                   "/bin/sh", "-c", remote_text(config, "slurm")}};
  // A step that names no GPUs gets the job's request, for each task or for all nodes.
  if (const auto gpus = config.slurm_gpus.find(host); gpus != config.slurm_gpus.end() && gpus->second > 0)
    command.words.insert(command.words.begin() + 1, concat("--gres=gpu:", gpus->second));
  // These would prefix the daemon's lines, or send them elsewhere.
  for (const char* name : {"SLURM_LABELIO", "SLURM_STDINMODE", "SLURM_STDOUTMODE", "SLURM_STDERRMODE", "SRUN_INPUT",
                           "SRUN_OUTPUT", "SRUN_ERROR"})
    command.environment.erase(name);
  // srun would take what the allocation has asked for, for each task or for all nodes, as this one step's request.
  std::erase_if(command.environment, [](const auto& entry) {
    constexpr std::array kRequests = {"SLURM_GPUS",      "SLURM_GPU_BIND", "SLURM_GRES",       "SLURM_TRES_",
                                      "SLURM_CPUS_PER_", "SRUN_CPUS_PER_", "SLURM_NTASKS_PER_"};
    return std::ranges::any_of(kRequests, [&](const char* prefix) { return entry.first.starts_with(prefix); });
  });
  return command;
}

}  // namespace meshwright
