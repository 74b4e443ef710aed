#include "launch/supervise/launch.h"

#include <unistd.h>

#include <iostream>

#include "base/text.h"
#include "comm/control/worker_link.h"
#include "launch/report/progress.h"
#include "launch/report/trace_file.h"
#include "launch/supervise/embedded_launcher.h"
#include "launch/supervise/job.h"
#include "launch/supervise/script_environment.h"
#include "launch/supervise/script_supervisor.h"
#include "launch/supervise/watch.h"

namespace meshwright {
namespace {

KeptScript start_script(const LaunchRequest& request, Environment environment) {
  const auto python = environment.extract(kPythonVariable);
  // The script is run by plain Python. PyTorch loads the device when it is imported, through an entry point.
  environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "1";
  const bool plans_only = !request.config.computes();
  if (plans_only) environment["PYTHONUNBUFFERED"] = "1";  // It will be stopped in mid-step, with no chance to flush.
  std::vector<std::string> words = {python ? python.mapped() : "python3"};
  if (request.module.empty()) {
    words.push_back(request.config.script);
  } else {
    words.insert(words.end(), {"-m", request.module});
  }
  words.insert(words.end(), request.config.args.begin(), request.config.args.end());
  return {words, std::move(environment), plans_only};
}

int supervise(EventLoop& loop, const LaunchRequest& request, Job& job) {
  Watch watch(loop, job);
  std::optional<int> code;
  {
    std::vector<int> signals = relayed_signals();
    signals.push_back(SIGCHLD);
    const auto caught = std::make_shared<std::vector<int>>();
    loop.on_signals(signals, [caught](int signal) { caught->push_back(signal); });
    const ScriptEnvironment environment(request, job.ticket(), job.devices_per_node());
    KeptScript script = start_script(request, environment.variables);
    auto ended = [&] {
      for (const int signal : std::exchange(*caught, {})) {
        if (signal != SIGCHLD) script.relay(signal);
      }
      code = script.poll();
      return code.has_value();
    };
    if (!watch.await_end(ended)) {
      job.end(true);  // The devices go to others, however long the script takes.
      if (job.spares_script()) loop.run_until(ended);
      if (!code) std::cerr << "meshwright: stopping the script, as its job has failed\n";
    }
  }
  return !watch.finish(code != 0) && code.value_or(0) == 0 ? 1 : code.value_or(1);
}

int run_job(EventLoop& loop, const LaunchRequest& request, JobReport& job_report) {
  std::optional<TraceFile> trace;
  if (!request.trace_file.empty()) trace.emplace(request.trace_file, job_report);
  Subscription metrics;
  if (std::optional<Endpoint> endpoint = request.metrics) {
    metrics = serve_metrics(loop, *endpoint, [&](Metrics& figures) { job_report.publish(figures); });
    job_report.notice(concat("metrics on ", *endpoint));
  }
  JobConfig config = request.config;
  if (request.cluster) {  // One daemon here does the planning.
    config.hosts.clear();
    config.nodes = 1;
  }
  Daemons daemons(loop, config, request.secret_file);
  Progress progress(loop, job_report, isatty(STDERR_FILENO) != 0 && !request.held ? &std::cerr : nullptr);
  Job job(loop, request, daemons, job_report, [&](const Message& message) {
    if (const std::optional<std::string> hunger = progress.hear(message)) {
      wire::NoticeT notice;
      notice.text = *hunger;
      job.tell_script(Message(std::move(notice)));
    }
    if (trace) trace->hear(message);
  });
  return request.held ? hold(loop, request, job) : supervise(loop, request, job);
}

}  // namespace

int launch(const LaunchRequest& request) {
  raise_descriptor_limit();
  JobReport job_report(std::cerr, request.show_plan);
  auto report = [&] {
    if (!request.report_file.empty()) job_report.write_report(request.report_file);
  };
  // A path that cannot be written should fail now, not after the training.
  if (!std::filesystem::is_other(request.report_file)) report();
  EventLoop loop;  // It outlives the message below, as its end may wait for a slow name look-up.
  int code = 1;
  try {
    code = run_job(loop, request, job_report);
  } catch (const std::exception& error) {
    std::cerr << concat("meshwright: ", printable_lines(error.what()), '\n');
    if (dynamic_cast<const UsageError*>(&error) != nullptr) code = kUsageError;
  }
  report();
  return code;
}

}  // namespace meshwright
