#include "launch/supervise/embedded_launcher.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <iostream>
#include <thread>

#include "base/error.h"
#include "launch/supervise/script_environment.h"
#include "launch/supervise/watch.h"

namespace meshwright {
namespace {

void hand_over(const Environment& environment) {
  for (const auto& [name, value] : environment) std::cout << name << '=' << value << '\0';
  std::cout.flush();
  require(std::freopen("/dev/null", "w", stdout) != nullptr, "cannot open /dev/null");
}

}  // namespace

void follow_parent() {
  std::signal(SIGPIPE, SIG_IGN);  // The report is still to be written when nobody reads the messages any more.
  std::signal(SIGTERM, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  std::thread([] {
    for (char ignored = 0; read(STDIN_FILENO, &ignored, 1) < 0 && errno == EINTR;) continue;
    kill(getpid(), SIGTERM);
  }).detach();
}

int hold(EventLoop& loop, const LaunchRequest& request, Job& job) {
  const auto released = std::make_shared<bool>(false);
  loop.on_signals({SIGTERM}, [released](int) { *released = true; });
  auto ended = [&] { return *released; };
  Watch watch(loop, job);
  if (watch.await_workers(ended)) {
    const ScriptEnvironment environment(request, job.ticket(), job.devices_per_node());
    hand_over(environment.variables);
    if (!watch.await_end(ended)) {
      std::cerr << "meshwright: the job has failed. For a new one, restart Python, or the notebook's kernel.\n";
    }
  }
  return watch.finish(false) ? 0 : 1;
}

}  // namespace meshwright
