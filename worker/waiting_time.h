#pragma once

#include "ir/plan.h"
#include "worker/backend.h"

namespace meshwright {

// How long a device stands still for other ranks in one run, by that device's own clock.
class WaitingTime {
 public:
  // Null for the wait that ends a run.
  void reach(const Instruction* instruction, Backend& backend);
  // Once the run has ended, after `run_seconds`.
  double seconds(double run_seconds) const;

 private:
  std::vector<Backend::Stamp> changes_;  // From computing to waiting and back, in turn.
};

}  // namespace meshwright
