#include "launch/launch.h"

#include <iostream>

#include "launch/holder.h"
#include "launch/job.h"
#include "launch/keeper.h"
#include "launch/local_daemons.h"
#include "launch/script_environment.h"
#include "launch/watch.h"

namespace meshwright {
namespace {

KeptScript start_script(const LaunchRequest& request, const Ticket& ticket) {
  Environment environment = script_environment(request, ticket);
  const auto python = environment.extract("MESHWRIGHT_PYTHON");
  // The script is run by plain Python. PyTorch loads the device when it is imported, through an entry point.
  environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "1";
  if (request.purpose != Ticket::Purpose::kRun) {
    environment["MESHWRIGHT_PLANS_ONLY"] = "1";
    environment["PYTHONUNBUFFERED"] = "1";  // It will be stopped in mid-step, with no chance to flush.
  }

  std::vector<std::string> words = {python ? python.mapped() : "python3"};
  if (request.module.empty()) {
    words.push_back(request.config.script);
  } else {
    words.insert(words.end(), {"-m", request.module});
  }
  words.insert(words.end(), request.config.args.begin(), request.config.args.end());
  return {words, std::move(environment)};
}

int supervise(EventLoop& loop, const LaunchRequest& request, Job& job) {
  Watch watch(loop, job);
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
      code = script.poll();
      return code.has_value();
    };
    watch.await_workers(ended);
    if (!watch.await_end(ended)) std::cerr << "meshwright: stopping the script, as its job has failed\n";
  }
  return !watch.finish() && code.value_or(0) == 0 ? 1 : code.value_or(1);
}

int run_job(EventLoop& loop, const LaunchRequest& request, Ledger& ledger) {
  const JobConfig& config = request.config;
  std::vector<Endpoint> nodes;
  for (const std::string& host : config.hosts) nodes.push_back(Endpoint::parse(host));
  if (request.cluster) nodes.clear();  // One daemon here does the planning.
  const auto secret_file = request.secret_file.empty() ? default_secret_file() : request.secret_file;
  Secret::read(secret_file);  // A bad file is reported here once, and not by each daemon.
  const LocalDaemons local(request.cluster ? 1 : (nodes.empty() ? config.nodes : 0), secret_file, config);
  Job job(loop, request, nodes.empty() ? local.endpoints() : nodes, secret_file, ledger);
  return request.held ? hold(loop, request, job) : supervise(loop, request, job);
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
    if (dynamic_cast<const UsageError*>(&error) != nullptr) code = kUsageError;
  }
  report();
  return code;
}

}  // namespace meshwright
