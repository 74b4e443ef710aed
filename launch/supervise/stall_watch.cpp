#include "launch/supervise/stall_watch.h"

#include <algorithm>

#include "base/event_loop.h"

namespace meshwright {
namespace {

constexpr size_t kMostRanksListed = 32;

}  // namespace

void StallWatch::hear(const wire::PulseT& pulse) {
  for (const auto& state : pulse.ranks) {
    wire::RankStateT& known = ranks_[state->rank];
    if (known.progress != state->progress) still_ticks_ = 0;
    known = *state;
  }
}

std::optional<StallWatch::Stall> StallWatch::check(double limit_seconds, const Roster& roster) {
  auto is_idle = [](const auto& entry) { return entry.second.doing == wire::Doing::Idle; };
  still_ticks_ = std::ranges::all_of(ranks_, is_idle) ? 0 : still_ticks_ + 1;
  if (seconds_of_ticks(still_ticks_) <= limit_seconds) return std::nullopt;
  still_ticks_ = 0;

  // A rank that is idle may only be ahead of the others, so one that is stuck in its own work is the likelier cause.
  std::vector<int> order;
  for (const wire::Doing doing : {wire::Doing::Computing, wire::Doing::Idle, wire::Doing::Waiting}) {
    for (const auto& [rank, state] : ranks_) {
      if (state.doing == doing) order.push_back(rank);
    }
  }
  auto name = [&](int rank) { return roster.name(roster.node_of(rank), rank); };
  Stall stall{concat("no rank has made progress for ", limit_seconds, " s, ")};
  if (ranks_[order[0]].doing != wire::Doing::Waiting) stall.rank = order[0];
  stall.text += stall.rank ? concat("and ", name(*stall.rank), " has not arrived") : "and all of them wait";
  order.resize(std::min(order.size(), kMostRanksListed));
  std::ranges::sort(order);
  for (const int rank : order) stall.text += concat("\n  ", name(rank), ' ', ranks_[rank].text);
  if (order.size() < ranks_.size()) stall.text += concat("\n  and ", ranks_.size() - order.size(), " more");
  return stall;
}

}  // namespace meshwright
