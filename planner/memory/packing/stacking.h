#pragma once

#include <algorithm>
#include <optional>

#include "planner/memory/packing/problem.h"

namespace meshwright::packing {

// Blocks to be stacked on uneven ground.
struct Site {
  std::vector<Block> blocks;    // In the order of their beginnings.
  std::vector<int64_t> floors;  // By section.
};

struct Sections {
  int begin = 0;
  int end = 0;

  bool meets(Sections other) const { return begin < other.end && other.begin < end; }
  Sections hull(Sections other) const { return {std::min(begin, other.begin), std::max(end, other.end)}; }
};

// A valley is a level run of sections that no waiting block leaves except over a higher floor.
struct Move {
  enum class Kind {
    kPlace,   // Puts the block on the floor of its valley.
    kRefuse,  // Decides that the block goes higher than that.
    kRaise,   // Gives up a valley that has no block to take, as far as its rim.
  };

  Kind kind;
  int block;
  Sections changes;  // The block's, or the valley.
};

// The waiting blocks cannot fit, whatever is done or undone outside `cause`.
struct DeadEnd {
  Sections cause;
  int overfull = -1;  // A section, if one is to blame.
};

// A site that is partly stacked, with moves that can be undone. Only packings in which no block could drop are reached.
class Stacking {
 public:
  Stacking(const Site& site, int64_t ceiling);

  // The move is made, and must be undone, even if it leads to a dead end.
  std::optional<DeadEnd> apply(const Move& move);
  void undo(const Move& move);
  std::optional<DeadEnd> check(Sections sections);

  bool done() const { return left_ == 0; }
  const Offsets& offsets() const { return lowest_; }  // When done.
  int sections() const { return static_cast<int>(floors_.size()); }
  int64_t floor(int section) const { return floors_[section]; }
  bool needed(int section) const { return loads_[section] > 0; }
  bool has_room_to_spare(int section) const { return floors_[section] + loads_[section] < ceiling_; }
  // The floor of the next section, which is out of reach if no waiting block is in both.
  int64_t wall_before(int section) const { return crossing_[section] > 0 ? floors_[section - 1] : kNoWay; }
  int64_t wall_after(int section) const { return crossing_[section + 1] > 0 ? floors_[section + 1] : kNoWay; }
  int first_block_from(int section) const { return first_block_[section]; }
  std::span<const int> blocks_in(int section) const { return blocks_in_[section]; }
  bool can_start_at(int id, int64_t offset) const { return waiting_[id] && lowest_[id] <= offset; }
  int64_t work() const { return work_; }

 private:
  static constexpr int64_t kNoWay = INT64_MAX;

  std::optional<DeadEnd> place(int id);
  std::optional<DeadEnd> refuse(int id);
  std::optional<DeadEnd> raise(Sections valley);
  DeadEnd explain(int section);
  void set(int64_t& slot, int64_t value);
  void set_waiting(int id, bool waiting);
  template <class Visit>
  void for_each_waiting(Sections sections, Visit visit);

  const std::vector<Block>& blocks_;
  int64_t ceiling_;
  // By section.
  std::vector<int64_t> floors_;
  std::vector<int64_t> loads_;  // Of the waiting blocks.
  std::vector<int> crossing_;   // How many waiting blocks are in both this section and the one before.
  std::vector<int> first_block_;
  std::vector<std::vector<int>> blocks_in_;
  std::vector<int> witness_;  // The block that was last seen to leave room for all the others above it.
  // By block.
  Offsets lowest_;  // The offset of a placed block, and a lower bound on that of a waiting one.
  std::vector<char> waiting_;

  int left_ = 0;
  std::vector<std::pair<int64_t*, int64_t>> old_values_;
  std::vector<size_t> marks_;  // By move, where its old values start.
  int64_t work_ = 0;
};

}  // namespace meshwright::packing
