#include "launch/supervise/watch.h"

#include <iostream>

#include "base/error.h"

namespace meshwright {
namespace {

// After a failure, the script has this long to meet the error.
constexpr std::chrono::seconds kGrace{10};

}  // namespace

bool Watch::has_failed() {
  for (; told_ < job_.problems().size(); ++told_) {
    if (!job_.problems()[told_].in_op) std::cerr << concat("meshwright: ", job_.problems()[told_].text, '\n');
  }
  return told_ > 0;
}

void Watch::run_until(const UserEnded& ended, bool or_ready) {
  auto is_over = [&] { return has_failed() || ended() || (or_ready && job_.is_ready()); };
  while (loop_.run_until([&] { return is_over() || job_.needs_recovery(); }) && !is_over()) job_.recover(ended);
}

bool Watch::await_workers(const UserEnded& ended) {
  run_until(ended, true);
  return !has_failed() && !ended();
}

bool Watch::await_end(const UserEnded& ended) {
  run_until(ended, false);
  auto is_over = [&] {
    has_failed();
    return ended();
  };
  return loop_.run_until(is_over, kGrace);
}

bool Watch::finish(bool script_failed) {
  job_.end(script_failed);
  return !has_failed();
}

}  // namespace meshwright
