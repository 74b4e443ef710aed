#include <CLI/CLI.hpp>
#include <fstream>
#include <iostream>

#include "base/process.h"
#include "base/text.h"
#include "comm/control/message.h"
#include "configs/cluster_file.h"
#include "configs/hostfile.h"
#include "launch/cli/admin.h"
#include "launch/provision/slurm.h"
#include "launch/supervise/embedded_launcher.h"
#include "launch/supervise/launch.h"
#include "launch/supervise/script_supervisor.h"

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

// The flags that say which nodes to use, and how.
struct ClusterFlags {
  std::string nodes;
  std::string devices;
  std::filesystem::path hostfile;
  Words settings;

  void add_nodes(CLI::App& command, const char* help, std::filesystem::path& secret_file) {
    command.add_option("--nodes", nodes, help)->type_name("N|HOST[:PORT],...");
    command.add_option("--hostfile", hostfile, "Lines of `HOST [slots=N]`, in place of --nodes")
        ->type_name("FILE")
        ->excludes("--nodes");
    command.add_option("--secret-file", secret_file, "Default: ~/.config/meshwright/secret, made on first use")
        ->type_name("FILE");
  }

  void add_all(CLI::App& command, std::filesystem::path& secret_file) {
    add_nodes(command,
              "How many daemons to start, here (default 1) or on Slurm's nodes (default all), or the hosts to use",
              secret_file);
    command
        .add_option("--devices-per-node,--nproc-per-node", devices,
                    "Workers on each node (default: one for each GPU, or one on the CPU)")
        ->type_name("N");
    command.add_option("--set", settings, "Set a job file key, dotted. Repeatable; wins over the file")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
  }

  void apply(const CLI::App& command, JobConfig& config, bool for_init, bool needs_devices = true) const {
    auto origin = [&](const char* flag) { return for_init ? "mw.init" : flag; };
    const bool has_devices = needs_devices && command.count("--devices-per-node") > 0;
    if (command.count("--nodes") > 0) set_key(config, "cluster.nodes", nodes, origin("--nodes"));
    if (command.count("--hostfile") > 0) {
      std::ifstream text(hostfile);
      require(text.good() && !std::filesystem::is_directory(hostfile), "cannot read the hostfile ", hostfile.string());
      read_hostfile(config, text, hostfile, has_devices || !needs_devices);
    }
    if (has_devices) set_key(config, "cluster.devices_per_node", devices, origin("--devices-per-node"));
    for (const std::string& setting : settings) {
      const size_t equals = setting.find('=');
      require(equals != std::string::npos, "--set takes KEY=VALUE, not '", setting, "'");
      set_key(config, setting.substr(0, equals), setting.substr(equals + 1), origin("--set"));
    }
  }
};

// `status`, `logs`, `cancel` and `doctor`.
class AdminCommands {
 public:
  explicit AdminCommands(CLI::App& app) {
    add(app, "status", "List the jobs of standing daemons", show_status);
    add(app, "logs", "Print what the nodes have logged of a job", show_logs)
        .add_option("JOB", request_.job, "Its id, or the start of that. Default: the newest");
    add(app, "cancel", "End a job that runs or waits", cancel_job)
        .add_option("JOB", request_.job, "Its id, or the start of that")
        ->required();
    add(app, "doctor", "Check the nodes' versions and devices, and time every link", examine_cluster);
  }

  // Nothing if the command line has none of them.
  std::optional<int> run() {
    const auto chosen = std::ranges::find_if(commands_, [](const auto& entry) { return entry.first->parsed(); });
    if (chosen == commands_.end()) return std::nullopt;
    const bool starts_daemons = chosen->second == examine_cluster;
    try {
      flags_.apply(*chosen->first, request_.config, false, starts_daemons);
      if (starts_daemons) adopt_slurm_allocation(request_.config);
      require(starts_daemons || flags_.nodes.empty() || !request_.config.hosts.empty(),
              "--nodes takes the daemons' hosts here, not a count");
    } catch (const Error& error) {
      std::cerr << "meshwright: " << printable_lines(error.what()) << '\n';
      return kUsageError;
    }
    return chosen->second(request_);
  }

 private:
  using Action = int (*)(const AdminRequest&);

  CLI::App& add(CLI::App& app, const char* name, const char* help, Action action) {
    CLI::App& command = *app.add_subcommand(name, help);
    if (action == examine_cluster) {
      flags_.add_all(command, request_.secret_file);
      command.add_flag("--patches", request_.patches, "Instead list what Meshwright replaces in PyTorch, and check it");
    } else {
      flags_.add_nodes(command, "The daemons' hosts (default 127.0.0.1)", request_.secret_file);
    }
    command.add_flag("--json", request_.json, "Print JSON");
    commands_.emplace_back(&command, action);
    return command;
  }

  AdminRequest request_;
  ClusterFlags flags_;
  std::vector<std::pair<CLI::App*, Action>> commands_;
};

int run(const Words& words) {
  if (!words.empty() && (words[0] == kSupervisorWord || words[0] == kGuardingSupervisorWord))
    return supervise_script({words.begin() + 1, words.end()}, words[0] == kGuardingSupervisorWord);

  LaunchRequest request;
  ClusterFlags flags;
  std::string metrics;
  CLI::App app("Trains a single-device PyTorch script on many devices.", "meshwright");
  app.set_version_flag("--version", build_name());
  app.require_subcommand(1);
  CLI::App& launching =
      *app.add_subcommand("launch", "Run JOB.yaml, SCRIPT.py or -m MODULE, followed by its arguments");
  CLI::App& planning =
      *app.add_subcommand("plan", "As launch, but print the plan of the script's step and compute nothing");
  CLI::App& holding = *app.add_subcommand(kEmbeddedWord)->group("");
  for (CLI::App* each : {&launching, &planning, &holding}) {
    flags.add_all(*each, request.secret_file);
    each->add_option("--report", request.report_file, "Write the job's figures there, as JSON")->type_name("FILE");
  }
  for (CLI::App* each : {&launching, &planning}) {
    each->add_flag_callback(
        "--torchrun", [&] { flags.settings.emplace_back("torchrun=true"); },
        "Set RANK, WORLD_SIZE and torchrun's other variables, for a world of one rank");
  }
  launching.add_flag("--show-plan", request.show_plan, "Describe each plan that repeats, in a few lines");
  launching
      .add_option("--trace", request.trace_file, "Write each rank's compute and communication there, for Perfetto")
      ->type_name("FILE");
  launching.add_option("--metrics", metrics, "Serve Prometheus metrics there, to anyone who asks")
      ->type_name("ADDRESS:PORT");
  holding.add_flag("--show-plan", request.show_plan);
  std::filesystem::path job_file;
  holding.add_option("--config", job_file);
  std::filesystem::path cluster_file;
  launching.add_option("--cluster", cluster_file, "Plan with this cluster file's rates, and measure nothing")
      ->type_name("FILE");
  bool details = false;
  planning
      .add_option("--cluster", cluster_file, "Plan for a described cluster. --nodes and --devices-per-node resize it")
      ->type_name("FILE");
  planning.add_flag("--details", details, "Also list each op under its module, with its SBP and ranks");
  planning.add_option("--html", request.page_file, "Also draw the plan there, as one page")->type_name("FILE");
  planning
      .add_option("--dump-passes", request.dump_folder, "Also write there what each of the planner's passes leaves")
      ->type_name("DIR");
  planning.add_option("--trace", request.trace_file, "As for launch. Nothing runs, so it stays empty")
      ->type_name("FILE");
  // For the help alone. The command's Python runs it, before it hands over to this program.
  app.add_subcommand("export", "Write a checkpoint's model as a folder that from_pretrained opens");
  AdminCommands admin(app);

  const bool plans = !words.empty() && words[0] == "plan";
  request.held = !words.empty() && words[0] == kEmbeddedWord;
  const CLI::App& command = request.held ? holding : (plans ? planning : launching);
  const auto target = plans || (!words.empty() && words[0] == "launch") ? find_target(command, words) : words.end();
  try {
    Words reversed(std::make_reverse_iterator(target), words.rend());
    app.parse(reversed);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }

  if (const std::optional<int> code = admin.run()) return *code;

  JobConfig& config = request.config;
  try {
    Words script_words(target, words.end());
    if (!request.held) read_target(request, job_file, script_words);
    if (!job_file.empty()) config = read_job_file(job_file);
    flags.apply(command, config, request.held);
    if (!metrics.empty()) request.metrics = Endpoint::parse(metrics);
    config.args.insert(config.args.end(), script_words.begin(), script_words.end());
    if (plans) config.purpose = details ? Purpose::kPrintDetails : Purpose::kPrintSummary;
    config.traces = !request.trace_file.empty();
    config.wants_page = !request.page_file.empty();
    config.dumps_passes = !request.dump_folder.empty();
    if (plans && command.count("--cluster") > 0) {
      Hardware& cluster = request.cluster.emplace(read_cluster_file(find_cluster_file(cluster_file)));
      if (command.count("--nodes") + command.count("--hostfile") > 0)
        cluster.nodes = std::max(config.nodes - config.recovery.spare_nodes, 1);
      if (command.count("--devices-per-node") > 0)
        cluster.devices_per_node = config.devices_per_node.value_or(cluster.devices_per_node);
      require(cluster.ranks() <= kMostDescribedRanks, "the described cluster has ", cluster.ranks(),
              " devices, but at most ", kMostDescribedRanks, " can be planned for");
    }
    if (launching.count("--cluster") > 0) request.rates = read_cluster_file(find_cluster_file(cluster_file));
    if (!request.cluster) adopt_slurm_allocation(config);
    validate(config, request.cluster ? std::optional(request.cluster->ranks()) : std::nullopt);
    if (!request.held && request.module.empty()) {
      require(!config.script.empty(), *target, ": the job has no script. Add a line such as `script: train.py`.");
      require(std::filesystem::exists(config.script), "the script ", config.script.string(), " does not exist");
    }
  } catch (const Error& error) {
    std::cerr << "meshwright: " << printable_lines(error.what()) << '\n';
    return kUsageError;
  }
  list_options(request, job_file, flags.settings);
  if (request.held) follow_parent();
  return launch(request);
}

}  // namespace
}  // namespace meshwright

int main(int argc, char** argv) {
  try {
    return meshwright::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "meshwright: " << meshwright::printable_lines(error.what()) << '\n';
    return 1;
  }
}
