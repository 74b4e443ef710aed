#pragma once

#include "daemon/worker/slot.h"
#include "ir/constants.h"

namespace meshwright {

// Has a stage's constants computed in one run, and puts copies of them in their places in the next.
class ConstantKeeper {
 public:
  using Action = std::function<void(Scalars)>;

  ConstantKeeper(const Plan& plan, const Stage& stage) : constants_(plan, stage), groups_(constants_.scalars.size()) {}

  // What to do instead of the instruction's own `action`. `results` are its slots.
  Action fold(int position, const Compute& compute, const std::vector<Slot*>& results, Action action);
  void begin_run(Scalars scalars);
  void end_run();

 private:
  struct Group {
    std::vector<Scalar> scalars;
    bool is_kept = false;  // For those.
  };

  Constants constants_;
  std::vector<Group> groups_;
};

}  // namespace meshwright
