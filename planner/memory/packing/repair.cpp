#include "planner/memory/packing/repair.h"

#include "planner/memory/packing/backtracking.h"

namespace meshwright::packing {
namespace {

constexpr int kMostReach = 2048;  // In sections. Clearing a window takes time in proportion to its width.

struct Clearing {
  std::vector<int> lifted;      // Ascending.
  std::vector<int64_t> floors;  // The tops of the blocks that stay, by section of the window.
  int64_t work = 0;
};

// Takes blocks from the top down that lie within the window and have nothing left above them.
Clearing clear_window(const Problem& problem, const Offsets& offsets, Sections window, int most_blocks) {
  const std::vector<Block>& blocks = problem.blocks;
  std::vector<std::pair<int64_t, int>> heap;
  for (int id = 0; id < problem.size() && blocks[id].begin < window.end; ++id) {
    if (blocks[id].end > window.begin) heap.emplace_back(offsets[id] + blocks[id].size, id);
  }
  std::ranges::make_heap(heap);

  Clearing clearing{.floors = std::vector<int64_t>(window.end - window.begin), .work = 10 * std::ssize(heap)};
  for (size_t open = clearing.floors.size(); open > 0 && !heap.empty(); heap.pop_back()) {
    std::ranges::pop_heap(heap);
    const auto [top, id] = heap.back();
    const int begin = std::max(blocks[id].begin, window.begin);
    const int length = std::min(blocks[id].end, window.end) - begin;
    const std::span floors = std::span(clearing.floors).subspan(begin - window.begin, length);
    clearing.work += 40 + length;
    if (std::ssize(clearing.lifted) < most_blocks && length == blocks[id].length() && std::ranges::max(floors) == 0) {
      clearing.lifted.push_back(id);
      continue;
    }
    for (int64_t& floor : floors) {
      open -= floor == 0 ? 1 : 0;
      floor = std::max(floor, top);
    }
  }
  std::ranges::sort(clearing.lifted);
  return clearing;
}

// Sections that the lifted blocks do not tell apart become one.
Site site_of(const Problem& problem, const Clearing& clearing, Sections window) {
  std::vector<int> cuts;
  for (const int id : clearing.lifted) cuts.insert(cuts.end(), {problem.blocks[id].begin, problem.blocks[id].end});
  std::ranges::sort(cuts);
  cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
  Site site;
  auto floor_at = [&](int cut) { return clearing.floors.begin() + (cut - window.begin); };
  for (size_t at = 1; at < cuts.size(); ++at) {
    site.floors.push_back(*std::max_element(floor_at(cuts[at - 1]), floor_at(cuts[at])));
  }
  auto section_at = [&](int cut) { return static_cast<int>(std::ranges::lower_bound(cuts, cut) - cuts.begin()); };
  for (const int id : clearing.lifted) {
    const Block& block = problem.blocks[id];
    site.blocks.push_back({section_at(block.begin), section_at(block.end), block.size});
  }
  return site;
}

}  // namespace

int64_t repair_highest(const Problem& problem, Offsets& offsets, int64_t goal, Random& random) {
  const int64_t height = problem.height_of(offsets);
  int highest = 0;
  while (offsets[highest] + problem.blocks[highest].size < height) ++highest;

  const int reach = random.any_scale(std::min(problem.sections(), kMostReach));
  auto margin = [&] { return reach / 2 + random.below(reach + 1); };
  const Sections window{std::max(0, problem.blocks[highest].begin - margin()),
                        std::min(problem.sections(), problem.blocks[highest].end + margin())};
  const Clearing clearing = clear_window(problem, offsets, window, 16 * random.any_scale(64));
  const int64_t count = std::ssize(clearing.lifted);
  const int64_t work = 2 * int64_t{problem.size()} + clearing.work + 100 * count;
  if (!std::ranges::binary_search(clearing.lifted, highest)) return work;

  // A gain of nothing only stirs the blocks, which may let a later repair succeed.
  const int64_t gain = (height - goal) >> random.below(5);
  const Site site = site_of(problem, clearing, window);
  Backtracking backtracking(site, height - gain, random);
  // Enough to place every block a few times. Many short tries do better than a few long ones.
  const int64_t most_work = 8 * count * (count + 200);
  if (backtracking.search(most_work) == Backtracking::Outcome::kFits) {
    for (int at = 0; at < count; ++at) offsets[clearing.lifted[at]] = backtracking.offsets()[at];
  }
  return work + backtracking.work();
}

}  // namespace meshwright::packing
