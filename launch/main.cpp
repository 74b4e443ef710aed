#include <CLI/CLI.hpp>
#include <iostream>

#include "comm/control/message.h"
#include "comm/control/process.h"
#include "configs/cluster_file.h"
#include "launch/holder.h"
#include "launch/keeper.h"
#include "launch/launch.h"

namespace meshwright {
namespace {

using Words = std::vector<std::string>;

constexpr int kMostDescribedRanks = 1 << 16;

// Where the script's own words begin. CLI11 would look among them for options of ours.
Words::const_iterator find_target(const CLI::App& command, const Words& words) {
  for (auto word = words.begin() + 1; word < words.end(); ++word) {
    if (*word == "-m" || *word == "--" || !word->starts_with('-')) return word;
    const CLI::Option* option = command.get_option_no_throw(*word);
    if (option != nullptr && option->get_expected_min() > 0 && word + 1 != words.end()) ++word;
  }
  return words.end();
}

// Takes JOB.yaml, SCRIPT.py or -m MODULE off the front of `words`.
void read_target(LaunchRequest& request, std::filesystem::path& job_file, Words& words) {
  if (!words.empty() && words[0] == "--") words.erase(words.begin());
  const bool is_module = !words.empty() && words[0] == "-m";
  require(words.size() > (is_module ? 1 : 0), "nothing to launch. Give JOB.yaml, SCRIPT.py or -m MODULE.");
  const std::filesystem::path target = words[is_module ? 1 : 0];
  const std::string extension = CLI::detail::to_lower(target.extension());
  if (is_module) {
    request.module = target;
  } else if (extension == ".yaml" || extension == ".yml") {
    job_file = target;
  } else {
    request.config.script = target;
  }
  words.erase(words.begin(), words.begin() + (is_module ? 2 : 1));
}

// A file, or the name of one that comes with Meshwright.
std::filesystem::path find_cluster_file(const std::filesystem::path& file) {
  const std::filesystem::path folder =
      std::filesystem::path(sibling_program("meshwright")).parent_path().parent_path() / "clusters";
  const std::filesystem::path shipped = (folder / file).replace_extension(".yaml");
  return !std::filesystem::exists(file) && std::filesystem::exists(shipped) ? shipped : file;
}

// As shim/meshwright/_init.py spells them.
void list_options(LaunchRequest& request, const std::filesystem::path& job_file, const Words& settings) {
  const JobConfig& config = request.config;
  request.options = {{"--nodes", concat(config.nodes)}};
  if (!config.hosts.empty()) request.options.emplace_back("--nodes", join(config.hosts, ","));
  for (const auto& [flag, file] : {std::pair("--config", job_file), std::pair("--report", request.report_file),
                                   std::pair("--secret-file", request.secret_file)}) {
    if (!file.empty()) request.options.emplace_back(flag, std::filesystem::absolute(file).lexically_normal());
  }
  for (const std::string& setting : settings) request.options.emplace_back("--set", setting);
  if (request.show_plan) request.options.emplace_back("--show-plan", "");
}

int run(const Words& words) {
  if (!words.empty() && words[0] == kKeeperWord) return keep({words.begin() + 1, words.end()});

  LaunchRequest request;
  std::string nodes;
  std::string devices;
  Words settings;
  CLI::App app("Trains a single-device PyTorch script on many devices.", "meshwright");
  app.set_version_flag("--version", build_name());
  app.require_subcommand(1);
  CLI::App& launching =
      *app.add_subcommand("launch", "Run JOB.yaml, SCRIPT.py or -m MODULE, followed by its arguments");
  CLI::App& planning =
      *app.add_subcommand("plan", "As launch, but print the plan of the script's step and compute nothing");
  CLI::App& holding = *app.add_subcommand(kHolderWord)->group("");
  for (CLI::App* each : {&launching, &planning, &holding}) {
    each->add_option("--nodes", nodes, "How many daemons to start here (default 1), or the running ones to use")
        ->type_name("N|HOST[:PORT],...");
    each->add_option("--devices-per-node,--nproc-per-node", devices,
                     "Workers on each node (default: one for each GPU, or one on the CPU)")
        ->type_name("N");
    each->add_option("--set", settings, "Set a job file key, dotted. Repeatable; wins over the file")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
    each->add_option("--secret-file", request.secret_file, "Default: ~/.config/meshwright/secret, made on first use")
        ->type_name("FILE");
    each->add_option("--report", request.report_file, "Write the job's figures there, as JSON")->type_name("FILE");
  }
  launching.add_flag("--show-plan", request.show_plan, "Describe each plan that repeats, in a few lines");
  holding.add_flag("--show-plan", request.show_plan);
  std::filesystem::path job_file;
  holding.add_option("--config", job_file);
  std::filesystem::path cluster_file;
  bool details = false;
  planning
      .add_option("--cluster", cluster_file, "Plan for a described cluster. --nodes and --devices-per-node resize it")
      ->type_name("FILE");
  planning.add_flag("--details", details, "Also list each op under its module, with its SBP and ranks");

  const bool plans = !words.empty() && words[0] == "plan";
  request.held = !words.empty() && words[0] == kHolderWord;
  const CLI::App& command = request.held ? holding : (plans ? planning : launching);
  const auto target = plans || (!words.empty() && words[0] == "launch") ? find_target(command, words) : words.end();
  try {
    Words reversed(std::make_reverse_iterator(target), words.rend());
    app.parse(reversed);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }

  JobConfig& config = request.config;
  try {
    Words script_words(target, words.end());
    if (!request.held) read_target(request, job_file, script_words);
    if (!job_file.empty()) config = read_job_file(job_file);
    auto origin = [&](const char* flag) { return request.held ? "mw.init" : flag; };
    if (command.count("--nodes") > 0) set_key(config, "cluster.nodes", nodes, origin("--nodes"));
    if (command.count("--devices-per-node") > 0) {
      set_key(config, "cluster.devices_per_node", devices, origin("--devices-per-node"));
    }
    for (const std::string& setting : settings) {
      const size_t equals = setting.find('=');
      require(equals != std::string::npos, "--set takes KEY=VALUE, not '", setting, "'");
      set_key(config, setting.substr(0, equals), setting.substr(equals + 1), origin("--set"));
    }
    config.args.insert(config.args.end(), script_words.begin(), script_words.end());
    if (plans) request.purpose = details ? Ticket::Purpose::kPrintDetails : Ticket::Purpose::kPrintSummary;
    if (plans && command.count("--cluster") > 0) {
      Hardware& cluster = request.cluster.emplace(read_cluster_file(find_cluster_file(cluster_file)));
      if (command.count("--nodes") > 0) cluster.nodes = config.nodes;
      if (command.count("--devices-per-node") > 0)
        cluster.devices_per_node = config.devices_per_node.value_or(cluster.devices_per_node);
      require(cluster.ranks() <= kMostDescribedRanks, "the described cluster has ", cluster.ranks(),
              " devices, but at most ", kMostDescribedRanks, " can be planned for");
    }
    validate(config, request.cluster ? std::optional(request.cluster->ranks()) : std::nullopt);
    if (!request.held && request.module.empty()) {
      require(!config.script.empty(), *target, ": the job has no script. Add a line such as `script: train.py`.");
      require(std::filesystem::exists(config.script), "the script ", config.script.string(), " does not exist");
    }
  } catch (const Error& error) {
    std::cerr << "meshwright: " << error.what() << '\n';
    return kUsageError;
  }
  list_options(request, job_file, settings);
  if (request.held) follow_parent();
  return launch(request);
}

}  // namespace
}  // namespace meshwright

int main(int argc, char** argv) {
  try {
    return meshwright::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "meshwright: " << error.what() << '\n';
    return 1;
  }
}
