#include "planner/schedule.h"

#include <map>

namespace meshwright {
namespace {

class Scheduler {
 public:
  Scheduler(const Program& program, int64_t bucket_bytes) : result_(program), bucket_bytes_(bucket_bytes) {
    result_.instructions.clear();
  }

  void defer(const Boxing& collective) { collectives_.emplace(collective.conversions[0].from, collective); }

  // Puts the collectives that start from `buffer` into their buckets.
  void ready(BufferId buffer) {
    const auto [first, last] = collectives_.equal_range(buffer);
    for (auto entry = first; entry != last; ++entry) {
      const Boxing& collective = entry->second;
      const Key key = {collective.kind, collective.axis};
      Bucket& bucket = open_[key];
      bucket.conversions.push_back(collective.conversions[0]);
      bucket.bytes += result_.buffers[buffer].type.bytes();
      bucketed_[collective.conversions[0].to] = key;
      if (bucket.bytes >= bucket_bytes_) start(key);
    }
    collectives_.erase(first, last);
  }

  void need(BufferId buffer) {
    if (const auto source = sources_.find(buffer); source != sources_.end()) need(source->second);
    if (const auto open = bucketed_.find(buffer); open != bucketed_.end()) start(open->second);
    const auto flying = in_flight_.find(buffer);
    if (flying == in_flight_.end()) return;
    const int position = flying->second;
    result_.instructions.push_back({Wait{position}});
    const std::vector<Conversion> arrived = std::get<Boxing>(result_.instructions[position].action).conversions;
    for (const Conversion& conversion : arrived) in_flight_.erase(conversion.to);
    for (const Conversion& conversion : arrived) ready(conversion.to);
  }

  Program run(const Program& program) && {
    std::vector<const Instruction*> local;
    for (const Instruction& instruction : program.instructions) {
      const auto* boxing = std::get_if<Boxing>(&instruction.action);
      if (boxing == nullptr || !communicates(boxing->kind)) {
        local.push_back(&instruction);
        continue;
      }
      defer(*boxing);
      sources_[boxing->conversions[0].to] = boxing->conversions[0].from;
    }
    for (const Binding& input : program.inputs) ready(input.buffer);
    for (const Instruction* instruction : local) {
      for (const BufferId buffer : instruction->reads()) need(buffer);
      result_.instructions.push_back(*instruction);
      for (const BufferId buffer : instruction->writes()) ready(buffer);
    }
    for (const auto& entry : sources_) need(entry.first);
    return std::move(result_);
  }

 private:
  using Key = std::pair<BoxingKind, int>;
  struct Bucket {
    std::vector<Conversion> conversions;
    int64_t bytes = 0;
  };

  void start(Key key) {
    std::vector<Conversion> conversions = std::move(open_.extract(key).mapped().conversions);
    for (const Conversion& conversion : conversions) {
      bucketed_.erase(conversion.to);
      in_flight_[conversion.to] = static_cast<int>(result_.instructions.size());
    }
    result_.instructions.push_back({Boxing{key.first, key.second, std::move(conversions)}});
  }

  Program result_;
  int64_t bucket_bytes_;
  std::multimap<BufferId, Boxing> collectives_;  // Those whose source is not ready, by that source.
  std::map<BufferId, BufferId> sources_;         // Of every collective, by its result.
  std::map<Key, Bucket> open_;
  std::map<BufferId, Key> bucketed_;
  std::map<BufferId, int> in_flight_;  // To the position of the instruction that will write it.
};

}  // namespace

Program schedule(const Program& program, int64_t bucket_bytes) { return Scheduler(program, bucket_bytes).run(program); }

}  // namespace meshwright
