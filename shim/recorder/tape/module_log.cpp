#include "shim/recorder/tape/module_log.h"

namespace meshwright {

void ModuleLog::note(uint64_t thread, uint64_t sequence, const Module* module) {
  const std::lock_guard lock(mutex_);
  const auto [change, added] = changes_.insert_or_assign({thread, sequence}, module);
  if (!added) return;
  by_age_.push_back(change);
  ++noted_;
  keep_newest(capacity_);
}

void ModuleLog::end_step() {
  const std::lock_guard lock(mutex_);
  if (step_ends_.empty() || step_ends_.back() != noted_) step_ends_.push_back(noted_);
  if (step_ends_.size() <= kRememberedSteps) return;
  keep_newest(noted_ - step_ends_.front());
  step_ends_.pop_front();
}

void ModuleLog::keep_newest(size_t count) {
  for (; by_age_.size() > count; by_age_.pop_front()) changes_.erase(by_age_.front());
}

const Module* ModuleLog::find(uint64_t thread, uint64_t sequence) const {
  const std::lock_guard lock(mutex_);
  auto change = changes_.upper_bound({thread, sequence});
  if (change == changes_.begin()) return nullptr;
  --change;
  return change->first.first == thread ? change->second : nullptr;
}

}  // namespace meshwright
