#include "planner/memory/packing/skyline.h"

#include <algorithm>
#include <utility>

namespace meshwright::packing {
namespace {

struct Stretch {
  int begin;
  int end;
  int64_t height;
};

}  // namespace

Offsets fill_skyline(const Problem& problem, std::span<const int> order, Waiting& waiting) {
  Offsets offsets(problem.size());
  waiting.fill(order);
  // The skyline is `before`, `here` and `after` reversed, between two walls. Heights fall all along `before`.
  std::vector<Stretch> before{{0, 0, INT64_MAX}};
  std::vector<Stretch> after{{problem.sections(), problem.sections(), INT64_MAX}};
  Stretch here{0, problem.sections(), 0};
  for (int left = problem.size(); left > 0;) {
    if (before.back().height <= here.height) {
      if (before.back().height == here.height) {
        here.begin = before.back().begin;
      } else {
        after.push_back(std::exchange(here, before.back()));
      }
      before.pop_back();
    } else if (after.back().height <= here.height) {
      if (after.back().height == here.height) {
        here.end = after.back().end;
      } else {
        before.push_back(std::exchange(here, after.back()));
      }
      after.pop_back();
    } else if (const int id = waiting.take(here.begin, here.end); id >= 0) {
      const Block& block = problem.blocks[id];
      offsets[id] = here.height;
      --left;
      if (block.end < here.end) after.push_back({block.end, here.end, here.height});
      if (here.begin < block.begin) before.push_back({here.begin, block.begin, here.height});
      here = {block.begin, block.end, here.height + block.size};
    } else {
      here.height = std::min(before.back().height, after.back().height);
    }
  }
  return offsets;
}

}  // namespace meshwright::packing
