#include "launch/watch.h"

#include <iostream>

#include "ir/error.h"

namespace meshwright {
namespace {

constexpr std::chrono::seconds kStartLimit{180};
// After a failure, the script has this long to meet the error and end by itself.
constexpr std::chrono::seconds kGrace{10};

}  // namespace

bool Watch::has_failed() {
  for (; told_ < job_.problems().size(); ++told_) {
    if (!job_.problems()[told_].in_op) std::cerr << concat("meshwright: ", job_.problems()[told_].text, '\n');
  }
  return told_ > 0;
}

bool Watch::await_workers(const UserEnded& ended) {
  auto is_over = [&] { return has_failed() || ended(); };
  const bool in_time = loop_.run_until([&] { return is_over() || job_.unready_nodes().empty(); }, kStartLimit);
  require(in_time, "the workers on ", join(job_.unready_nodes()), " did not join the others within ",
          kStartLimit.count(), " s. Can the nodes reach each other?");
  return !is_over();
}

bool Watch::await_end(const UserEnded& ended) {
  loop_.run_until([&] { return has_failed() || ended(); });
  return loop_.run_until(
      [&] {
        has_failed();
        return ended();
      },
      kGrace);
}

bool Watch::finish() {
  job_.end();
  return !has_failed();
}

}  // namespace meshwright
