#include "planner/precedent.h"

#include <algorithm>
#include <set>

#include "ir/ops.h"

namespace meshwright {
namespace {

constexpr size_t kMostPrecedents = 256;
// Beyond this factor in work, another balance of computing and sending is likely to win.
constexpr double kPrecedentReach = 16;
constexpr uint64_t kNameless = 0;

uint64_t mix(uint64_t hash, uint64_t fact) {
  hash = (hash ^ fact) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

bool follows_its_neighbours(const Op& op) {
  static const std::set<std::string_view> names = {ops::kReshape,      ops::kPermute, ops::kExpand,    ops::kSlice,
                                                   ops::kSliceScatter, ops::kStrided, ops::kEnterTurn, ops::kLeaveTurn};
  return names.contains(op.name);
}

// By op. Two names that collide cost some speed, and nothing else: every signature is drawn from the legal ones.
std::vector<uint64_t> name_ops(const Step& step) {
  std::vector<uint64_t> names;
  std::unordered_map<uint64_t, int> seen;
  for (size_t index = 0; index < step.graph.ops.size(); ++index) {
    const Op& op = step.graph.ops[index];
    const Step::Place& place = step.places[index];
    const uint64_t call = mix(mix(std::hash<std::string>()(op.name), place.part), place.slot < 0 ? op.origin : -1);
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

Precedent::Precedent(const Space& space, const Decisions& decisions)
    : outline_(outline_of(space.whole().study.step)),
      rows_(space.whole().study.classes.rows()),
      work_seconds_(space.work_seconds()),
      candidate_(decisions.candidate),
      schedule_(decisions.schedule),
      signatures_(decisions.strategy.signatures) {
  const std::vector<uint64_t> names = name_ops(decisions.study->step);
  for (size_t index = 0; index < names.size(); ++index) nodes_[names[index]] = decisions.study->ties.node_of[index];
  nodes_.erase(kNameless);
}

bool Precedent::is_for(const Space& space, uint64_t outline, int64_t wanted_rows) const {
  return outline == outline_ && rows_ >= std::min(space.whole().study.classes.rows(), wanted_rows) &&
         space.work_seconds() <= kPrecedentReach * work_seconds_ &&
         work_seconds_ <= kPrecedentReach * space.work_seconds();
}

bool Precedent::keeps_weights(const Study& study) const {
  const std::vector<uint64_t> names = name_ops(study.step);
  return std::ranges::all_of(study.step.slots, [&](const Step::Slot& slot) {
    const auto node = nodes_.find(names[slot.first_port]);
    if (!slot.weight || !slot.fixed || node == nodes_.end()) return true;
    return std::ranges::equal(signatures_[node->second], slot.now.layout, {},
                              [](const Signature& signature) { return signature.outputs.at(0); });
  });
}

Choice Precedent::follow(Space& space, const Conditions& conditions, Stopwatch& watch) const {
  Candidate candidate = candidate_;
  if (candidate.turns > 1) candidate.turns = std::min(candidate.turns, space.most_turns(candidate));
  const Study& study = space.form(candidate).study;
  const std::vector<uint64_t> names = name_ops(study.step);
  Examples examples;
  for (const Ties::Node& node : study.ties.nodes) {
    const auto known = nodes_.find(names[node.op]);
    examples.push_back(known == nodes_.end() ? nullptr : &signatures_[known->second]);
  }
  watch.lap(Stopwatch::kAnalysis);
  Decisions decisions{&study, candidate, adapt_strategy(study, candidate, conditions.hardware, examples),
                      space.stages(candidate), schedule_};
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

void Precedents::add(const Space& space, const Decisions& decisions) {
  by_use_.emplace_front(space, decisions);
  if (by_use_.size() > kMostPrecedents) by_use_.pop_back();
}

const Precedent* Precedents::find(const Space& space, const std::optional<Candidate>& settled,
                                  const Conditions& conditions) {
  const uint64_t outline = outline_of(space.whole().study.step);
  const int64_t wanted_rows = int64_t{conditions.hardware.ranks()} * conditions.pins.micro_batches.value_or(1);
  const auto found = std::ranges::find_if(by_use_, [&](const Precedent& each) {
    return each.is_for(space, outline, wanted_rows) &&
           (!settled || (each.candidate().axes == settled->axes && each.keeps_weights(space.whole().study)));
  });
  if (found == by_use_.end()) return nullptr;
  by_use_.splice(by_use_.begin(), by_use_, found);
  return &*found;
}

}  // namespace meshwright
