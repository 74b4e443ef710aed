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
    place->second = by_use_.insert(by_use_.end(), {&place->first, ops_in(segment), next_id_++});
    ops_ += ops_in(place->first);
  }
  by_use_.splice(by_use_.end(), by_use_, place->second);
  return *place->second;
}

PlanCache::Entry* PlanCache::find(const Segment& segment) {
  const auto known = entries_.find(segment);
  if (known == entries_.end()) return nullptr;
  by_use_.splice(by_use_.end(), by_use_, known->second);
  return &*known->second;
}

PlanCache::Entry& PlanCache::add_family(const Segment& member) {
  const int64_t id = next_id_++;
  ops_ += ops_in(member);
  return *(families_[id] = by_use_.insert(by_use_.end(), {nullptr, ops_in(member), id}));
}

PlanCache::Entry& PlanCache::use_family(int64_t id) {
  by_use_.splice(by_use_.end(), by_use_, families_.at(id));
  return by_use_.back();
}

std::vector<int64_t> PlanCache::evict(int64_t spared) {
  std::vector<int64_t> evicted;
  for (auto entry = by_use_.begin(); ops_ > most_ops_ && std::next(entry) != by_use_.end();) {
    if (entry->id == spared) {
      ++entry;
      continue;
    }
    evicted.push_back(entry->id);
    ops_ -= entry->ops;
    entry->segment == nullptr ? void(families_.erase(entry->id)) : void(entries_.erase(entries_.find(*entry->segment)));
    entry = by_use_.erase(entry);
  }
  return evicted;
}

}  // namespace meshwright
