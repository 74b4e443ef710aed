#include "planner/memory/packing/stacking.h"

#include <numeric>

namespace meshwright::packing {

Stacking::Stacking(const Site& site, int64_t ceiling)
    : blocks_(site.blocks),
      ceiling_(ceiling),
      floors_(site.floors),
      loads_(floors_.size()),
      crossing_(floors_.size() + 1),
      first_block_(floors_.size() + 1),
      blocks_in_(floors_.size()),
      witness_(floors_.size()),
      lowest_(blocks_.size()),
      waiting_(blocks_.size()) {
  for (int id = 0; id < std::ssize(blocks_); ++id) {
    set_waiting(id, true);
    ++first_block_[blocks_[id].begin + 1];
    for (int section = blocks_[id].begin; section < blocks_[id].end; ++section) {
      blocks_in_[section].push_back(id);
      witness_[section] = id;
      lowest_[id] = std::max(lowest_[id], floors_[section]);
    }
    work_ += 100 + 4 * blocks_[id].length();
  }
  std::partial_sum(first_block_.begin(), first_block_.end(), first_block_.begin());
}

void Stacking::set(int64_t& slot, int64_t value) {
  old_values_.emplace_back(&slot, slot);
  slot = value;
  work_ += 2;
}

void Stacking::set_waiting(int id, bool waiting) {
  const Block block = blocks_[id];
  const int sign = waiting ? 1 : -1;
  waiting_[id] = waiting;
  left_ += sign;
  for (int section = block.begin; section < block.end; ++section) {
    loads_[section] += sign * block.size;
    crossing_[section] += sign;
  }
  crossing_[block.begin] -= sign;
  work_ += block.length();
}

template <class Visit>
void Stacking::for_each_waiting(Sections sections, Visit visit) {
  for (const int id : blocks_in_[sections.begin]) {
    if (waiting_[id]) visit(id);
  }
  const int first = first_block_[sections.begin + 1];
  const int last = first_block_[sections.end];
  for (int id = first; id < last; ++id) {
    if (waiting_[id]) visit(id);
  }
  work_ += std::ssize(blocks_in_[sections.begin]) + last - first;
}

// Each block of the section is held too high by the nearest high floor that it reaches, or else by a move that changed
// this very section.
DeadEnd Stacking::explain(int section) {
  const int64_t limit = ceiling_ - loads_[section];
  int left = section;
  while (left >= 0 && floors_[left] <= limit) --left;
  int right = section;
  while (right < sections() && floors_[right] <= limit) ++right;
  work_ += right - left;
  Sections cause{section, section + 1};
  for_each_waiting(cause, [&](int id) {
    const bool by_right = right < blocks_[id].end;
    if (blocks_[id].begin <= left && (!by_right || section - left <= right - section)) {
      cause.begin = left;
    } else if (by_right) {
      cause.end = right + 1;
    }
  });
  return {cause, section};
}

std::optional<DeadEnd> Stacking::check(Sections sections) {
  work_ += sections.end - sections.begin;
  for (int section = sections.begin; section < sections.end; ++section) {
    auto can_go_first = [&](int id) { return can_start_at(id, ceiling_ - loads_[section]); };
    if (!needed(section) || can_go_first(witness_[section])) continue;
    const std::vector<int>& ids = blocks_in_[section];
    const auto found = std::ranges::find_if(ids, can_go_first);
    work_ += 5 + (found - ids.begin());
    if (found == ids.end()) return explain(section);
    witness_[section] = *found;
  }
  return std::nullopt;
}

std::optional<DeadEnd> Stacking::place(int id) {
  const Block block = blocks_[id];
  const int64_t top = lowest_[id] + block.size;
  set_waiting(id, false);
  for (int section = block.begin; section < block.end; ++section) set(floors_[section], top);
  Sections affected{block.begin, block.end};
  for_each_waiting(affected, [&](int other) {
    const Block& above = blocks_[other];
    // Blocks with the same sections can swap, so one that was refused here need not be tried just above.
    const bool swaps = above.begin == block.begin && above.end == block.end && lowest_[other] > lowest_[id];
    const int64_t lowest = swaps ? top + 1 : top;
    if (lowest_[other] >= lowest) return;
    set(lowest_[other], lowest);
    affected = affected.hull({above.begin, above.end});
  });
  return check(affected);
}

// The block must now rest on one that is still waiting, and so must any block just like it.
std::optional<DeadEnd> Stacking::refuse(int id) {
  const Block block = blocks_[id];
  const Sections sections{block.begin, block.end};
  int64_t least = kNoWay;
  for_each_waiting(sections, [&](int other) {
    if (other != id) least = std::min(least, blocks_[other].size);
  });
  if (least == kNoWay) return DeadEnd{sections};
  const int64_t lowest = lowest_[id] + least;
  for (int twin = first_block_[block.begin]; twin < first_block_[block.begin + 1]; ++twin) {
    if (blocks_[twin] == block && can_start_at(twin, lowest - 1)) set(lowest_[twin], lowest);
  }
  return check(sections);
}

std::optional<DeadEnd> Stacking::raise(Sections valley) {
  const int64_t rim = std::min(wall_before(valley.begin), wall_after(valley.end - 1));
  for (int id = first_block_[valley.begin]; id < first_block_[valley.end]; ++id) {
    if (!waiting_[id] || blocks_[id].end > valley.end) continue;
    // Wherever it went, it could drop into the gap.
    if (floors_[valley.begin] + blocks_[id].size <= rim) return DeadEnd{valley};
    if (lowest_[id] <= rim) set(lowest_[id], rim + 1);
  }
  for (int section = valley.begin; section < valley.end; ++section) set(floors_[section], rim);
  return check(valley);
}

std::optional<DeadEnd> Stacking::apply(const Move& move) {
  marks_.push_back(old_values_.size());
  work_ += 50;
  if (move.kind == Move::Kind::kPlace) return place(move.block);
  return move.kind == Move::Kind::kRefuse ? refuse(move.block) : raise(move.changes);
}

void Stacking::undo(const Move& move) {
  if (move.kind == Move::Kind::kPlace) set_waiting(move.block, true);
  for (; old_values_.size() > marks_.back(); old_values_.pop_back()) {
    *old_values_.back().first = old_values_.back().second;
  }
  marks_.pop_back();
}

}  // namespace meshwright::packing
