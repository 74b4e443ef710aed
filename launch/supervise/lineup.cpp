#include "launch/supervise/lineup.h"

#include <algorithm>
#include <deque>

namespace meshwright {

std::vector<int> choose_lineup(std::vector<int> present, const std::vector<int>& alive, const std::set<int>& slow,
                               size_t full_size) {
  constexpr int kVacant = -1;
  const std::set<int> working(present.begin(), present.end());
  const std::set<int> answering(alive.begin(), alive.end());
  std::deque<int> spares;
  std::ranges::copy_if(alive, std::back_inserter(spares), [&](int node) { return !working.contains(node); });
  std::ranges::stable_partition(spares, [&](int node) { return !slow.contains(node); });
  auto take_spare = [&] {
    const int node = spares.front();
    spares.pop_front();
    return node;
  };
  present.resize(full_size, kVacant);
  for (int& node : present) {
    if (!answering.contains(node)) node = spares.empty() ? kVacant : take_spare();
  }
  for (int& node : present) {
    if (slow.contains(node) && !spares.empty() && !slow.contains(spares.front())) node = take_spare();
  }
  std::erase(present, kVacant);
  return present;
}

}  // namespace meshwright
