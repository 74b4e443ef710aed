#include "shim/recorder/plan_cache.h"

#include <algorithm>

namespace meshwright {
namespace {

// Even the shortest plan takes about as much memory as so many ops.
constexpr int64_t kOpsOfAnyPlan = 20;

int64_t ops_in(const PlanCache::Key& key) {
  const auto* segment = std::get_if<Segment>(&key);
  return kOpsOfAnyPlan + (segment != nullptr ? std::ssize(segment->steps) : std::ssize(std::get<1>(key)));
}

}  // namespace

PlanCache::Entry& PlanCache::use(Key key) {
  const auto [place, added] = entries_.try_emplace(std::move(key));
  if (added) {
    place->second = by_use_.insert(by_use_.end(), {&place->first, next_id_++});
    ops_ += ops_in(place->first);
  }
  by_use_.splice(by_use_.end(), by_use_, place->second);
  return *place->second;
}

PlanCache::Entry* PlanCache::find(int64_t id) {
  const auto found = std::ranges::find(by_use_.rbegin(), by_use_.rend(), id, &Entry::id);
  return found == by_use_.rend() ? nullptr : &*found;
}

Evicted PlanCache::evict(int64_t spared) {
  Evicted evicted;
  for (auto entry = by_use_.begin(); ops_ > most_ops_ && std::next(entry) != by_use_.end();) {
    if (entry->id == spared) {
      ++entry;
      continue;
    }
    if (std::holds_alternative<Segment>(*entry->key)) {
      evicted.segments.push_back(entry->id);
    } else {
      for (const auto& [placements, plan] : entry->plans) evicted.moves.push_back(plan.id);
    }
    ops_ -= ops_in(*entry->key);
    entries_.erase(entries_.find(*entry->key));
    entry = by_use_.erase(entry);
  }
  return evicted;
}

}  // namespace meshwright
