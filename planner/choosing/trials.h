#pragma once

#include "planner/choosing/lower.h"
#include "planner/choosing/stopwatch.h"

namespace meshwright {

// How a candidate did when it was lowered and played through.
struct Trial {
  std::string name;
  TimeSpent time;
  double seconds = 0;
  int64_t peak_bytes = 0;
};

struct Choice {
  Decisions decisions;  // It refers to the space.
  StepPlan plan;
  std::vector<Trial> runners_up;  // Those that fit come first, the fastest first.
  std::vector<std::string> notices;
};

// Lowers decisions, and keeps the best plan: the fastest that fits, or else the smallest.
class Trials {
 public:
  Trials(const Conditions& conditions, Stopwatch& watch) : conditions_(conditions), watch_(watch) {}

  bool fits(int64_t bytes) const { return bytes <= conditions_.usable_bytes(); }
  bool found() const { return best_ && fits(best_->plan.peak_bytes); }
  // Infinite until a plan fits.
  double best_seconds() const;
  const Choice& best() const { return best_.value(); }
  int64_t lowered_ops() const { return lowered_ops_; }

  // Nothing if the schedule would make the stages wait for each other. The decisions are made to honour
  // `memory.offload: always`.
  std::optional<Trial> judge(Decisions& decisions);
  // Likewise, but while the plan does not fit and could still be the best, it is made thriftier: first in its order,
  // then by ever more offloading if it offloads at all, by ever more recomputation, and last by chunks.
  std::optional<Trial> squeeze(Decisions decisions);
  // So that the smallest plan is chosen among those that follow.
  void forget_best() { best_.reset(); }

  Choice conclude() &&;

 private:
  std::pair<bool, double> rank_of(int64_t peak_bytes, double seconds) const;
  bool tighten(Decisions& decisions, int round) const;
  bool is_settled(const std::optional<Trial>& trial) const;
  void offload_more(Decisions& decisions, std::optional<Trial>& trial);
  bool may_gain_by_chunks(const Decisions& decisions, const Trial& trial) const;

  const Conditions& conditions_;
  Stopwatch& watch_;
  std::vector<Trial> trials_;
  // Of the latest.
  std::vector<std::pair<int64_t, bool>> stage_peaks_;
  int64_t widest_bytes_ = 0;
  bool cannot_offload_ = false;
  std::optional<Choice> best_;
  int64_t lowered_ops_ = 0;
};

}  // namespace meshwright
