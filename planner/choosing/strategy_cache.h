#pragma once

#include <list>
#include <unordered_map>

#include "planner/choosing/space.h"
#include "planner/choosing/trials.h"

namespace meshwright {

// What a search chose for a step, in terms that hold for any sizes of its inputs. An op is known by the recorded call
// that it came from. Views are left out, as other sizes spell the same view with other ops.
class CachedStrategy {
 public:
  CachedStrategy(const Space& space, const Decisions& decisions);

  // Whether it is for the same ops on the same weights, with a batch that divides as far and work of a similar size.
  bool is_for(const Space& space, uint64_t outline, int64_t wanted_rows) const;
  // Whether it leaves the weights that are fixed in place as they lie.
  bool keeps_weights(const StepAnalysis& analysis) const;
  const Candidate& candidate() const { return candidate_; }

  // Lowers the step with the same choices. The plan may not fit.
  Choice follow(Space& space, const Conditions& conditions, Stopwatch& watch) const;

 private:
  uint64_t outline_;
  int64_t rows_;
  double work_seconds_;
  Candidate candidate_;
  Schedule schedule_;
  bool offloads_;
  std::vector<std::vector<Signature>> signatures_;
  std::unordered_map<uint64_t, int> nodes_;  // Into those, by op.
};

// Keeps those that were used last.
class StrategyCache {
 public:
  void add(const Space& space, const Decisions& decisions);
  // Null if there is none. With `settled`, only one on that mesh will do.
  const CachedStrategy* find(const Space& space, const std::optional<Candidate>& settled, const Conditions& conditions);

 private:
  std::list<CachedStrategy> by_use_;
};

}  // namespace meshwright
