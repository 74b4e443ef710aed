#pragma once

#include <list>
#include <map>

#include "shim/recorder/tape/segment.h"

namespace meshwright {

// The segments that have plans. Its bound counts recorded ops, as a plan's memory in every process grows with
// them.
class PlanCache {
 public:
  struct Entry {
    const Segment* segment = nullptr;  // Null for a family.
    int64_t ops = 0;
    int64_t id = 0;
    std::shared_ptr<const Program> program;
  };

  explicit PlanCache(int64_t most_ops) : most_ops_(most_ops) {}

  // A new entry has no program. It stays where it is until it is evicted.
  Entry& use(const Segment& segment);
  // Null if there is none.
  Entry* find(const Segment& segment);
  // For a family of segments, each about as long as this one. It is found by its id alone.
  Entry& add_family(const Segment& member);
  Entry& use_family(int64_t id);
  // Evicts those used longest ago until the rest are within the bound, but neither the latest nor entry `spared`.
  std::vector<int64_t> evict(int64_t spared);

 private:
  int64_t most_ops_;
  int64_t ops_ = 0;
  int64_t next_id_ = 0;
  std::list<Entry> by_use_;  // The latest is last.
  std::map<Segment, std::list<Entry>::iterator> entries_;
  std::map<int64_t, std::list<Entry>::iterator> families_;
};

}  // namespace meshwright
