#pragma once

#include <map>
#include <optional>

#include "client/dispatch/roster.h"

namespace meshwright {

// Finds a node that holds the others up for long: it computes for longer than they do, and not because it has more
// work.
class SlowNodes {
 public:
  struct Finding {
    int node = 0;  // Its id.
    double factor = 0;
  };

  // A node must be slow in several windows in a row, each with so many seconds of running.
  SlowNodes(Roster roster, double window_seconds) : roster_(std::move(roster)), window_seconds_(window_seconds) {}

  std::optional<Finding> hear(int rank, const wire::DoneT& done);

 private:
  struct Work {
    double seconds = 0;
    int64_t flops = 0;
    int64_t steps = 0;
  };

  std::optional<Finding> end_window();

  Roster roster_;
  double window_seconds_;
  double running_seconds_ = 0;  // Of the first rank, in this window.
  std::map<int, Work> by_rank_;
  std::map<int, int64_t> total_flops_;
  std::map<size_t, int> slow_windows_;  // By node.
};

}  // namespace meshwright
