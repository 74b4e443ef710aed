#include "shim/recorder/tape/plan_cache.h"

namespace meshwright {
namespace {

// Even the shortest plan takes about as much memory as so many ops.
constexpr int64_t kOpsOfAnyPlan = 20;

int64_t ops_in(const Segment& segment) { return kOpsOfAnyPlan + std::ssize(segment.steps); }

}  // namespace

PlanCache::Entry& PlanCache::use(const Segment& segment) {
  const auto [place, added] = entries_.try_emplace(segment);
  if (added) {
    place->second = by_use_.insert(by_use_.end(), {&place->first, next_id_++});
    ops_ += ops_in(place->first);
  }
  by_use_.splice(by_use_.end(), by_use_, place->second);
  return *place->second;
}

std::vector<int64_t> PlanCache::evict(int64_t spared) {
  std::vector<int64_t> evicted;
  for (auto entry = by_use_.begin(); ops_ > most_ops_ && std::next(entry) != by_use_.end();) {
    if (entry->id == spared) {
      ++entry;
      continue;
    }
    evicted.push_back(entry->id);
    ops_ -= ops_in(*entry->segment);
    entries_.erase(entries_.find(*entry->segment));
    entry = by_use_.erase(entry);
  }
  return evicted;
}

}  // namespace meshwright
