#include "launch/supervise/slow_nodes.h"

#include <algorithm>

namespace meshwright {

namespace {

constexpr double kSlowFactor = 1.5;
constexpr int kSlowWindows = 3;
constexpr int64_t kFewestSteps = 3;

// How many times the median of the others each figure is.
std::vector<double> against_others(const std::vector<double>& figures) {
  std::vector<double> sorted = figures;
  std::ranges::sort(sorted);
  const size_t middle = (sorted.size() - 1) / 2;
  std::vector<double> factors;
  for (const double figure : figures) factors.push_back(figure / sorted[figure > sorted[middle] ? middle : middle + 1]);
  return factors;
}

}  // namespace

std::optional<SlowNodes::Finding> SlowNodes::hear(int rank, const wire::DoneT& done) {
  Work& work = by_rank_[rank];
  work.seconds += done.seconds - done.waiting_seconds;
  work.flops += done.flops - std::exchange(total_flops_[rank], done.flops);
  work.steps += done.ends_step ? 1 : 0;
  running_seconds_ += rank == 0 ? done.seconds : 0;
  const bool has_ended = rank == 0 && running_seconds_ >= window_seconds_ && work.steps >= kFewestSteps;
  return has_ended ? end_window() : std::nullopt;
}

std::optional<SlowNodes::Finding> SlowNodes::end_window() {
  running_seconds_ = 0;
  std::vector<double> for_a_step(roster_.nodes.size());  // Of each node's slowest rank.
  std::vector<double> for_a_flop(roster_.nodes.size());
  for (const auto& [rank, work] : std::exchange(by_rank_, {})) {
    if (work.steps == 0 || work.flops == 0) continue;
    const size_t node = roster_.node_of(rank);
    for_a_step[node] = std::max(for_a_step[node], work.seconds / static_cast<double>(work.steps));
    for_a_flop[node] = std::max(for_a_flop[node], work.seconds / static_cast<double>(work.flops));
  }
  if (for_a_step.size() < 2 || std::ranges::min(for_a_step) <= 0) return std::nullopt;
  for_a_step = against_others(for_a_step);
  for_a_flop = against_others(for_a_flop);
  std::optional<Finding> found;
  for (size_t node = 0; node < for_a_step.size(); ++node) {
    const double factor = std::min(for_a_step[node], for_a_flop[node]);
    int& windows = slow_windows_[node];
    windows = factor > kSlowFactor ? windows + 1 : 0;
    if (windows == kSlowWindows) found = {roster_.ids[node], factor};
  }
  return found;
}

}  // namespace meshwright
