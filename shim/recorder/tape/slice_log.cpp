#include "shim/recorder/tape/slice_log.h"

namespace meshwright {

int64_t SliceLog::choose_block(const Slice& slice, int64_t largest, int64_t own) {
  Seen& seen = seen_.try_emplace(place_, Seen{slice, largest != own}).first->second;
  ++place_.back();
  if (!seen.changes && slice != seen.first) {
    seen.changes = true;
    spelling_ += seen.had_larger_block ? 1 : 0;
  }
  return seen.changes ? own : largest;
}

}  // namespace meshwright
