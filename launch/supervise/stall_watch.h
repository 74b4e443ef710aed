#pragma once

#include <map>

#include "client/dispatch/roster.h"

namespace meshwright {

// Notices when some rank has work to do and no rank gets any further. A pause in the script leaves them all idle, and
// is no stall.
class StallWatch {
 public:
  struct Stall {
    std::string text;
    std::optional<int> rank;  // The first that has not arrived where the others wait. None if all wait.
  };

  void hear(const wire::PulseT& pulse);
  // At each tick.
  std::optional<Stall> check(double limit_seconds, const Roster& roster);

 private:
  std::map<int, wire::RankStateT> ranks_;
  int64_t still_ticks_ = 0;
};

}  // namespace meshwright
