#pragma once

#include "planner/memory/packing/chance.h"
#include "planner/memory/packing/stacking.h"

namespace meshwright::packing {

// A complete search for a way to stack a site under a ceiling. From a dead end it jumps back to the last move that had
// a part in it. It restarts often, and turns first to the sections that have few options and have often been overfull.
class Backtracking {
 public:
  enum class Outcome { kFits, kCannotFit, kOutOfWork };

  Backtracking(const Site& site, int64_t ceiling, Random& random);

  // After kOutOfWork, another call goes on where this one stopped.
  Outcome search(int64_t most_work);
  const Offsets& offsets() const { return stacking_.offsets(); }  // After kFits.
  int64_t work() const { return work_ + stacking_.work(); }

 private:
  struct Choice {
    Move move;
    Sections reason;  // The sections whose state the move depends on.
  };

  void restart();
  Choice choose();
  bool count_options(Sections valley);
  int choose_block(Sections valley, int section);
  std::optional<Sections> make(const Choice& choice);
  bool advance();

  const std::vector<Block>& blocks_;
  Random& random_;
  Stacking stacking_;
  std::vector<Choice> path_;
  std::vector<int> option_steps_;  // By section, how many more blocks it could take than the one before.
  std::vector<double> blame_;      // By section.
  double next_blame_ = 1;
  std::vector<double> appeal_;  // By block.
  double snug_bonus_ = 1;
  int64_t restarts_ = 0;
  int64_t refusals_left_ = 0;
  int64_t work_ = 0;
};

}  // namespace meshwright::packing
