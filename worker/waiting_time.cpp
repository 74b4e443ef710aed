#include "worker/waiting_time.h"

#include "worker/activity.h"

namespace meshwright {

void WaitingTime::reach(const Instruction* instruction, Backend& backend) {
  const bool was_waiting = changes_.size() % 2 == 1;
  if (waits_for_peers(instruction, !backend.target().can.is_asynchronous) != was_waiting)
    changes_.push_back(backend.stamp());
}

double WaitingTime::seconds(double run_seconds) const {
  double sum = 0;
  for (size_t start = 0; start < changes_.size(); start += 2)
    sum += (start + 1 < changes_.size() ? changes_[start + 1]() : run_seconds) - changes_[start]();
  return sum;
}

}  // namespace meshwright
