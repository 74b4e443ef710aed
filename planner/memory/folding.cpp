#include "planner/memory/folding.h"

#include <algorithm>
#include <climits>

namespace meshwright {

Folding::Folding(const Stage& stage, int micro_batches)
    : micro_batches_(micro_batches), instructions_(static_cast<int>(stage.instructions.size())) {
  for (int number = 0; number < std::ssize(stage.passes); ++number) {
    const Pass& pass = stage.passes[number];
    auto range = std::ranges::lower_bound(ranges_, pass.begin, {}, &Range::begin);
    if (range == ranges_.end() || range->begin != pass.begin) range = ranges_.insert(range, {pass.begin, pass.end});
    range->passes.push_back(number);
  }
}

int Folding::range_at(int position) const {
  return static_cast<int>(std::ranges::upper_bound(ranges_, position, {}, &Range::end) - ranges_.begin());
}

// Past the last range or micro-batch is the end of the run.
int Folding::pass_of(int range, int micro_batch) const {
  if (range == std::ssize(ranges_) || micro_batch >= micro_batches_) return INT_MAX;
  const std::vector<int>& passes = ranges_[range].passes;
  return passes[std::min<size_t>(micro_batch, passes.size() - 1)];
}

Folding::Extent Folding::between(int birth, Life::Kind kind, int death, int window) {
  const int first = range_at(birth);
  const int last = range_at(death);
  const auto [entry, added] = known_.try_emplace({first, kind, last, window}, Extent{INT_MAX, 0});
  Extent& extent = entry->second;
  const bool each_micro_batch = kind == Life::Kind::kEachMicroBatch;
  for (int micro_batch = each_micro_batch ? 0 : micro_batches_ - 1; added && micro_batch < micro_batches_;
       ++micro_batch) {
    const int from = pass_of(first, kind == Life::Kind::kAccumulator ? 0 : micro_batch);
    const int to = pass_of(last, micro_batch + window);
    if (from >= to) continue;
    extent.upper = std::max(extent.upper, ranges_[first].end);
    if (to != INT_MAX) extent.lower = std::min(extent.lower, ranges_[last].begin);
    for (const Range& range : ranges_) {
      const auto next = std::ranges::upper_bound(range.passes, from);
      if (next == range.passes.end() || *next >= to) continue;
      extent.lower = std::min(extent.lower, range.begin);
      extent.upper = std::max(extent.upper, range.end);
    }
    const std::vector<int>& births = ranges_[first].passes;
    if (each_micro_batch)
      extent.copies = std::max<int>(extent.copies, std::ranges::upper_bound(births, to) - births.begin() - micro_batch);
  }
  return {std::min(extent.lower, birth), std::max(extent.upper, death + 1), extent.copies};
}

Folding::Extent Folding::extent_of(const Life& life) {
  const int death = life.death == Life::kNever ? instructions_ : life.death;
  if (micro_batches_ == 1) return {life.birth, death + 1};
  const Extent own = between(life.birth, life.kind, death, 0);
  if (life.sent_at < 0) return own;
  const Extent sent = between(life.birth, life.kind, life.sent_at, life.window);
  return {std::min(own.lower, sent.lower), std::max(own.upper, sent.upper), std::max(own.copies, sent.copies)};
}

}  // namespace meshwright
