#pragma once

#include "ops/constants.h"
#include "worker/slot.h"

namespace meshwright {

// Has a stage's constants computed in one run, and puts copies of them in their places in the next.
class ConstantCache {
 public:
  using Action = std::function<void(Scalars)>;

  ConstantCache(const Plan& plan, const Stage& stage) : constants_(plan, stage), groups_(constants_.scalars.size()) {}

  // What to do instead of the instruction's own `action`. `results` are its slots.
  Action fold(int position, const Compute& compute, const std::vector<Slot*>& results, Action action);
  void begin_run(Scalars scalars);
  void end_run();
  // The plan's sizes have changed.
  void forget();

 private:
  struct Group {
    std::vector<Scalar> scalars;
    bool is_kept = false;  // For those.
  };

  Constants constants_;
  std::vector<Group> groups_;
};

}  // namespace meshwright
