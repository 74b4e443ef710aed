#pragma once

#include <list>
#include <map>
#include <variant>

#include "shim/recorder/segment.h"

namespace meshwright {

// The plans that the script knows of. Its bound counts recorded ops, as a plan's memory in every process grows with
// them.
class PlanCache {
 public:
  using Key = std::variant<Segment, std::vector<Move>>;
  struct Entry {
    const Key* key = nullptr;
    int64_t id = 0;
    std::map<std::vector<Placement>, PlanInfo> plans;  // By where the inputs lie.
  };

  explicit PlanCache(int64_t most_ops) : most_ops_(most_ops) {}

  // A new entry has no plans. It stays where it is until it is evicted.
  Entry& use(Key key);
  // Null once it has been evicted.
  Entry* find(int64_t id);
  // Evicts those used longest ago until the rest are within the bound, but neither the latest nor entry `spared`.
  Evicted evict(int64_t spared);

 private:
  int64_t most_ops_;
  int64_t ops_ = 0;
  int64_t next_id_ = 0;
  std::list<Entry> by_use_;  // The latest is last.
  std::map<Key, std::list<Entry>::iterator> entries_;
};

}  // namespace meshwright
