#include "planner/memory/packing/backtracking.h"

namespace meshwright::packing {
namespace {

constexpr int kRefusalsPerRestart = 100;
constexpr double kBlameGrowth = 1.01;  // Recent dead ends count for more.
constexpr double kBlameRange = 1e50;

}  // namespace

Backtracking::Backtracking(const Site& site, int64_t ceiling, Random& random)
    : blocks_(site.blocks),
      random_(random),
      stacking_(site, ceiling),
      option_steps_(site.floors.size() + 1),
      blame_(site.floors.size(), 1),
      appeal_(blocks_.size()) {}

// Runs grow without bound, which keeps the search complete, but most are short.
void Backtracking::restart() {
  for (; !path_.empty(); path_.pop_back()) stacking_.undo(path_.back().move);
  ++restarts_;
  refusals_left_ = kRefusalsPerRestart * (restarts_ & -restarts_);
  const int size_roots = random_.below(3);
  const double noise = fraction(random_);
  snug_bonus_ = 1 + 3 * fraction(random_);
  for (size_t id = 0; id < blocks_.size(); ++id) {
    appeal_[id] = blocks_[id].length() * blocks_[id].rooted_size(size_roots) * (1 + noise * fraction(random_));
  }
  work_ += 10 * std::ssize(blocks_);
}

bool Backtracking::count_options(Sections valley) {
  std::fill(option_steps_.begin() + valley.begin, option_steps_.begin() + valley.end, 0);
  const int64_t floor = stacking_.floor(valley.begin);
  const int first = stacking_.first_block_from(valley.begin);
  const int last = stacking_.first_block_from(valley.end);
  bool any = false;
  for (int id = first; id < last; ++id) {
    if (!stacking_.can_start_at(id, floor)) continue;
    ++option_steps_[blocks_[id].begin];
    --option_steps_[blocks_[id].end];
    any = true;
  }
  work_ += 20 + last - first + 2 * (valley.end - valley.begin);
  return any;
}

// A block that touches a wall, and more so one that comes level with it, leaves a simpler skyline.
int Backtracking::choose_block(Sections valley, int section) {
  const int64_t floor = stacking_.floor(section);
  int best = -1;
  double most_appeal = 0;
  for (const int id : stacking_.blocks_in(section)) {
    if (!stacking_.can_start_at(id, floor)) continue;
    const Block& block = blocks_[id];
    auto bonus = [&](int64_t wall) { return wall == floor + block.size ? snug_bonus_ * snug_bonus_ : snug_bonus_; };
    double appeal = appeal_[id];
    if (block.begin == valley.begin) appeal *= bonus(stacking_.wall_before(valley.begin));
    if (block.end == valley.end) appeal *= bonus(stacking_.wall_after(valley.end - 1));
    if (appeal <= most_appeal) continue;
    most_appeal = appeal;
    best = id;
  }
  work_ += std::ssize(stacking_.blocks_in(section));
  return best;
}

Backtracking::Choice Backtracking::choose() {
  Sections best_valley;
  int best_section = -1;
  double most_urgency = 0;
  for (Sections run; run.end < stacking_.sections();) {
    run = {run.end, run.end + 1};
    if (!stacking_.needed(run.begin)) continue;
    const int64_t floor = stacking_.floor(run.begin);
    while (stacking_.wall_after(run.end - 1) == floor) ++run.end;
    if (stacking_.wall_before(run.begin) < floor || stacking_.wall_after(run.end - 1) < floor) continue;
    if (!count_options(run)) {
      work_ += run.end;
      return {{Move::Kind::kRaise, -1, run}, {run.begin - 1, run.end + 1}};
    }
    int options = 0;
    for (int section = run.begin; section < run.end; ++section) {
      options += option_steps_[section];
      const int branches = options + (stacking_.has_room_to_spare(section) ? 1 : 0);
      if (options == 0 || blame_[section] <= most_urgency * branches) continue;
      most_urgency = blame_[section] / branches;
      best_valley = run;
      best_section = section;
    }
  }
  work_ += stacking_.sections();
  const int id = choose_block(best_valley, best_section);
  const Sections sections{blocks_[id].begin, blocks_[id].end};
  return {{Move::Kind::kPlace, id, sections}, sections};
}

// Returns the cause of the dead end, if the move leads to one.
std::optional<Sections> Backtracking::make(const Choice& choice) {
  path_.push_back(choice);
  const std::optional<DeadEnd> dead_end = stacking_.apply(choice.move);
  if (!dead_end) return std::nullopt;
  if (dead_end->overfull >= 0) blame_[dead_end->overfull] += next_blame_;
  next_blame_ *= kBlameGrowth;
  if (next_blame_ > kBlameRange) {
    for (double& blame : blame_) blame = std::max(blame / next_blame_, 1 / kBlameRange);
    next_blame_ = 1;
  }
  return dead_end->cause;
}

// Makes one move, and backs out of any dead end. Returns false if there is no way out.
bool Backtracking::advance() {
  std::optional<Sections> cause = make(choose());
  while (cause && !path_.empty()) {
    const auto [move, reason] = path_.back();
    path_.pop_back();
    stacking_.undo(move);
    if (!cause->meets(move.changes)) continue;
    cause = cause->hull(reason);
    if (move.kind != Move::Kind::kPlace) continue;
    --refusals_left_;
    cause = make({{Move::Kind::kRefuse, move.block, move.changes}, *cause});
  }
  return !cause;
}

Backtracking::Outcome Backtracking::search(int64_t most_work) {
  const int64_t end = work() + most_work;
  if (stacking_.check({0, stacking_.sections()})) return Outcome::kCannotFit;
  while (!stacking_.done()) {
    if (work() >= end) return Outcome::kOutOfWork;
    if (refusals_left_ <= 0) restart();
    if (!advance()) return Outcome::kCannotFit;
  }
  return Outcome::kFits;
}

}  // namespace meshwright::packing
