#include "planner/choosing/strategy_cache.h"

#include <algorithm>
#include <set>
#include "ops/definition.h"

namespace meshwright {
namespace {

constexpr size_t kMostCached = 256;
// Beyond this factor in work, another balance of computing and sending is likely to win.
constexpr double kCacheReach = 16;
constexpr uint64_t kNameless = 0;

uint64_t mix(uint64_t hash, uint64_t fact) {
  hash = (hash ^ fact) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

bool follows_its_neighbours(const Op& op) { return has(op, Trait::kSpelledBySizes); }

// By op. Two names that collide cost some speed, and nothing else: every signature is drawn from the legal ones.
std::vector<uint64_t> name_ops(const Step& step) {
  std::vector<uint64_t> names;
  std::unordered_map<uint64_t, int> seen;
  for (size_t index = 0; index < step.graph.ops.size(); ++index) {
    const Op& op = step.graph.ops[index];
    const Step::Place& place = step.places[index];
    const uint64_t call =
        mix(mix(std::hash<std::string>()(op.name.text()), place.part), place.slot < 0 ? op.origin : -1);
    names.push_back(follows_its_neighbours(op) ? kNameless : mix(call, seen[call]++));
  }
  return names;
}

uint64_t outline_of(const Step& step) {
  const std::vector<uint64_t> names = name_ops(step);
  uint64_t outline = 0;
  for (size_t index = 0; index < names.size(); ++index) {
    const int slot = step.places[index].slot;
    uint64_t hash = names[index];
    if (slot >= 0 && step.slots[slot].weight) {
      for (const int64_t size : step.graph.values[step.graph.ops[index].outputs[0]].shape) hash = mix(hash, size);
    }
    outline += hash;
  }
  return outline;
}

}  // namespace

CachedStrategy::CachedStrategy(const Space& space, const Decisions& decisions)
    : outline_(outline_of(space.whole().analysis.step)),
      rows_(space.whole().analysis.classes.rows()),
      work_seconds_(space.work_seconds()),
      candidate_(decisions.candidate),
      schedule_(decisions.schedule),
      offloads_(decisions.memory.offloads()),
      signatures_(decisions.strategy.signatures) {
  const std::vector<uint64_t> names = name_ops(decisions.analysis->step);
  for (size_t index = 0; index < names.size(); ++index) nodes_[names[index]] = decisions.analysis->ties.node_of[index];
  nodes_.erase(kNameless);
}

bool CachedStrategy::is_for(const Space& space, uint64_t outline, int64_t wanted_rows) const {
  return outline == outline_ && rows_ >= std::min(space.whole().analysis.classes.rows(), wanted_rows) &&
         space.work_seconds() <= kCacheReach * work_seconds_ && work_seconds_ <= kCacheReach * space.work_seconds();
}

bool CachedStrategy::keeps_weights(const StepAnalysis& analysis) const {
  const std::vector<uint64_t> names = name_ops(analysis.step);
  return std::ranges::all_of(analysis.step.slots, [&](const Step::Slot& slot) {
    const auto node = nodes_.find(names[slot.first_port]);
    if (!slot.weight || !slot.fixed || node == nodes_.end()) return true;
    return std::ranges::equal(signatures_[node->second], slot.now.layout, {},
                              [](const Signature& signature) { return signature.outputs.at(0); });
  });
}

Choice CachedStrategy::follow(Space& space, const Conditions& conditions, Stopwatch& watch) const {
  Candidate candidate = candidate_;
  if (candidate.micro_batches > 1)
    candidate.micro_batches = std::min(candidate.micro_batches, space.most_micro_batches(candidate));
  const StepAnalysis& analysis = space.form(candidate).analysis;
  const std::vector<uint64_t> names = name_ops(analysis.step);
  Examples examples;
  for (const Ties::Node& node : analysis.ties.nodes) {
    const auto known = nodes_.find(names[node.op]);
    examples.push_back(known == nodes_.end() ? nullptr : &signatures_[known->second]);
  }
  watch.lap(Stopwatch::kAnalysis);
  Decisions decisions{&analysis, candidate, adapt_strategy(analysis, candidate, conditions.hardware, examples),
                      space.stages(candidate), schedule_};
  if (offloads_) decisions.memory = {.tight = true, .offloaded = std::vector<int64_t>(candidate.stages)};
  watch.lap(Stopwatch::kStages);

  Trials trials(conditions, watch);
  if (!trials.squeeze(decisions)) {
    decisions.schedule = Schedule::kGpipe;
    trials.squeeze(decisions);
  }
  Choice choice = std::move(trials).conclude();
  choice.notices = space.relaxations(candidate);
  return choice;
}

void StrategyCache::add(const Space& space, const Decisions& decisions) {
  by_use_.emplace_front(space, decisions);
  if (by_use_.size() > kMostCached) by_use_.pop_back();
}

const CachedStrategy* StrategyCache::find(const Space& space, const std::optional<Candidate>& settled,
                                          const Conditions& conditions) {
  const uint64_t outline = outline_of(space.whole().analysis.step);
  const int64_t wanted_rows = int64_t{conditions.hardware.ranks()} * conditions.pins.micro_batches.value_or(1);
  const auto found = std::ranges::find_if(by_use_, [&](const CachedStrategy& each) {
    return each.is_for(space, outline, wanted_rows) &&
           (!settled || (each.candidate().has_meshes_of(*settled) && each.keeps_weights(space.whole().analysis)));
  });
  if (found == by_use_.end()) return nullptr;
  by_use_.splice(by_use_.begin(), by_use_, found);
  return &*found;
}

}  // namespace meshwright
