#pragma once

#include "planner/memory/packing/backtracking.h"
#include "planner/memory/packing/greedy.h"

namespace meshwright::packing {

// Lowers a packing by three methods that take turns, since each is much the best on some problems: greedy passes on
// large ones, a search of the whole on small and tight ones, and repairs where only a few places are tight.
class Compression {
 public:
  Compression(const Problem& problem, Offsets start, int64_t goal, uint64_t seed);

  Offsets run(int64_t most_work);

 private:
  void offer(const Offsets& offsets);
  // Each takes one turn, and returns its work.
  int64_t pass_greedily();
  int64_t repair();
  int64_t search_whole();

  const Problem& problem_;
  Offsets best_;
  int64_t height_;
  int64_t goal_;  // It rises when it proves to be out of reach.
  Random random_;
  Greedy greedy_;
  int64_t recipe_height_ = 0;  // The lowest that the current recipe has reached.
  int passes_left_ = 0;
  Site whole_;
  std::optional<Backtracking> search_;
  int64_t ceiling_ = 0;
  int64_t searches_ = 0;
  int64_t turns_left_ = 0;
};

}  // namespace meshwright::packing
