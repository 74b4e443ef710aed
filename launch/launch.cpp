#include "launch/launch.h"

#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "launch/job.h"
#include "launch/keeper.h"
#include "launch/local_daemons.h"

namespace meshwright {
namespace {

constexpr std::chrono::seconds kStartLimit{180};
// After a failure, the script has this long to meet the error and end by itself.
constexpr std::chrono::seconds kGrace{10};

// These make many scripts and libraries start a process group of their own.
bool is_rank_variable(const std::string& name) {
  static const std::set<std::string> names = {"RANK",         "LOCAL_RANK",    "WORLD_SIZE",   "LOCAL_WORLD_SIZE",
                                              "GROUP_RANK",   "NODE_RANK",     "MASTER_ADDR",  "MASTER_PORT",
                                              "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS"};
  return names.contains(name) || name.starts_with("PMI_") || name.starts_with("PMIX_") ||
         name.starts_with("OMPI_COMM_WORLD_") || name.starts_with("TORCHELASTIC_");
}

// What shim/meshwright/_job_pins.py reads.
std::string module_pins_text(const JobConfig& config, int ranks) {
  const StageLimit limit = stage_limit(config, ranks);
  nlohmann::json pins = nlohmann::json::array();
  for (const ModulePin& pin : config.modules) {
    pins.push_back({{"glob", pin.glob},
                    {"stage", pin.stage},
                    {"recompute", static_cast<int>(pin.recompute)},
                    {"key", pin.describe()}});
  }
  const nlohmann::json all = {
      {"pins", pins}, {"stages", limit.count}, {"reason", limit.reason}, {"launcher", getpid()}};
  return all.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

KeptScript start_script(const LaunchRequest& request, const Ticket& ticket) {
  Environment environment = current_environment();
  const auto python = environment.extract("MESHWRIGHT_PYTHON");
  std::erase_if(environment, [](const auto& entry) { return is_rank_variable(entry.first); });
  for (const auto& [name, value] : request.config.env) environment[name] = value;
  // The script is run by plain Python. PyTorch loads the device when it is imported, through an entry point.
  environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "1";
  // It will be stopped in mid-step, with no chance to flush.
  if (request.purpose != Ticket::Purpose::kRun) environment["PYTHONUNBUFFERED"] = "1";
  environment[kTicketVariable] = ticket.text();
  environment["MESHWRIGHT_MODULES"] = module_pins_text(request.config, ticket.ranks());

  std::vector<std::string> words = {python ? python.mapped() : "python3"};
  if (request.module.empty()) {
    words.push_back(request.config.script);
  } else {
    words.insert(words.end(), {"-m", request.module});
  }
  words.insert(words.end(), request.config.args.begin(), request.config.args.end());
  return {words, std::move(environment)};
}

// Tells the user of each of a job's problems once.
class Alarm {
 public:
  explicit Alarm(const Job& job) : job_(job) {}

  bool sound() {
    for (; told_ < job_.problems().size(); ++told_) {
      if (!job_.problems()[told_].in_op) std::cerr << concat("meshwright: ", job_.problems()[told_].text, '\n');
    }
    return told_ > 0;
  }

 private:
  const Job& job_;
  size_t told_ = 0;
};

int supervise(EventLoop& loop, const LaunchRequest& request, Job& job) {
  Alarm alarm(job);
  std::optional<int> code;
  {
    std::vector<int> signals = relayed_signals();
    signals.push_back(SIGCHLD);
    const auto caught = std::make_shared<std::vector<int>>();
    loop.on_signals(signals, [caught](int signal) { caught->push_back(signal); });
    KeptScript script = start_script(request, job.ticket());
    auto ended = [&] {
      for (const int signal : std::exchange(*caught, {})) {
        if (signal != SIGCHLD) script.relay(signal);
      }
      alarm.sound();
      code = script.poll();
      return code.has_value();
    };
    auto over = [&] { return ended() || alarm.sound(); };
    const bool in_time = loop.run_until([&] { return over() || job.unready_nodes().empty(); }, kStartLimit);
    require(in_time, "the workers on ", join(job.unready_nodes()), " did not join the others within ",
            kStartLimit.count(), " s. Can the nodes reach each other?");
    loop.run_until(over);
    if (!loop.run_until(ended, kGrace)) std::cerr << "meshwright: stopping the script, as its job has failed\n";
  }
  job.end();
  return alarm.sound() && code.value_or(0) == 0 ? 1 : code.value_or(1);
}

int run_job(EventLoop& loop, const LaunchRequest& request, Ledger& ledger) {
  const JobConfig& config = request.config;
  std::vector<Endpoint> nodes;
  for (const std::string& host : config.hosts) nodes.push_back(Endpoint::parse(host));
  if (request.cluster) nodes.clear();  // One daemon here does the planning.
  const auto secret_file = request.secret_file.empty() ? default_secret_file() : request.secret_file;
  Secret::read(secret_file);  // A bad file is reported here once, and not by each daemon.
  const LocalDaemons local(request.cluster ? 1 : (nodes.empty() ? config.nodes : 0), secret_file);
  Job job(loop, request, nodes.empty() ? local.endpoints() : nodes, secret_file, ledger);
  return supervise(loop, request, job);
}

}  // namespace

int launch(const LaunchRequest& request) {
  Ledger ledger(std::cerr, request.show_plan);
  auto report = [&] {
    if (!request.report_file.empty()) ledger.write_report(request.report_file);
  };
  // A path that cannot be written should fail now, not after the training.
  if (!std::filesystem::is_other(request.report_file)) report();
  EventLoop loop;  // It outlives the message below, as its end may wait for a slow name look-up.
  int code = 1;
  try {
    code = run_job(loop, request, ledger);
  } catch (const std::exception& error) {
    std::cerr << concat("meshwright: ", error.what(), '\n');
  }
  report();
  return code;
}

}  // namespace meshwright
