#include "planner/memory/packing/compression.h"

#include "planner/memory/packing/repair.h"

namespace meshwright::packing {
namespace {

constexpr int64_t kWorkPerTurn = 1'000'000;
constexpr int kTurnsPerSearch = 24;  // Every second search gets twice as many, every fourth four times, and so on.
constexpr int kPassesWithoutGain = 12;
// A search keeps a list of blocks for each section, and looks at every section for each move.
constexpr int kMostBlocksToSearch = 3000;

}  // namespace

Compression::Compression(const Problem& problem, Offsets start, int64_t goal, uint64_t seed)
    : problem_(problem),
      best_(std::move(start)),
      height_(problem.height_of(best_)),
      goal_(goal),
      random_(seed),
      greedy_(problem),
      whole_{problem.blocks, std::vector<int64_t>(problem.sections())} {}

void Compression::offer(const Offsets& offsets) {
  const int64_t height = problem_.height_of(offsets);
  if (height >= height_) return;
  best_ = offsets;
  height_ = height;
}

int64_t Compression::pass_greedily() {
  const int64_t before = greedy_.work();
  if (passes_left_-- == 0) {
    greedy_.start(Recipe::any(random_));
    recipe_height_ = INT64_MAX;
  }
  const Offsets offsets = greedy_.pass(goal_, random_);
  if (const int64_t height = problem_.height_of(offsets); height < recipe_height_) {
    recipe_height_ = height;
    passes_left_ = kPassesWithoutGain;
  }
  offer(offsets);
  return greedy_.work() - before;
}

int64_t Compression::repair() {
  const int64_t work = repair_highest(problem_, best_, goal_, random_);
  height_ = problem_.height_of(best_);
  return work;
}

// Half of the searches aim at the goal, where the least room to spare prunes the most. The others settle for less.
int64_t Compression::search_whole() {
  const bool fresh = turns_left_ == 0 || ceiling_ >= height_;
  if (fresh) {
    ++searches_;
    turns_left_ = kTurnsPerSearch * (searches_ & -searches_);
    ceiling_ = random_.one_in(2) ? goal_ : goal_ + (height_ - goal_) / 16 * random_.below(16);
    search_.emplace(whole_, ceiling_, random_);
  }
  const int64_t before = fresh ? 0 : search_->work();
  const Backtracking::Outcome outcome = search_->search(kWorkPerTurn);
  turns_left_ = outcome == Backtracking::Outcome::kOutOfWork ? turns_left_ - 1 : 0;
  if (outcome == Backtracking::Outcome::kFits) offer(search_->offsets());
  if (outcome == Backtracking::Outcome::kCannotFit) goal_ = ceiling_ + 1;
  return search_->work() - before;
}

Offsets Compression::run(int64_t most_work) {
  int64_t greedy = 0;
  int64_t repairs = 0;
  int64_t searches = 0;
  const bool small = problem_.size() <= kMostBlocksToSearch;
  while (height_ > goal_ && greedy + repairs + searches < most_work) {
    if (small && searches < repairs) {
      searches += search_whole();
    } else if (repairs < (small ? 3 * greedy : greedy / 2)) {
      repairs += repair();
    } else {
      greedy += pass_greedily();
    }
  }
  return best_;
}

}  // namespace meshwright::packing
