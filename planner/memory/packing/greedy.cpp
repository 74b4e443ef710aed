#include "planner/memory/packing/greedy.h"

#include <algorithm>
#include <numeric>

#include "planner/memory/packing/skyline.h"

namespace meshwright::packing {

Recipe Recipe::any(Random& random) {
  Recipe recipe;
  if (random.one_in(6)) recipe.measure = random.one_in(2) ? Measure::kLateEnd : Measure::kEarlyBeginning;
  if (random.one_in(2)) recipe.size_roots = random.below(6);
  recipe.stretch = random.any_scale(32) / 16.0;
  recipe.promotion = random.one_in(4) ? 0 : random.any_scale(32) / 32.0;
  recipe.noise = random.one_in(3) ? 0 : random.any_scale(16) / 8.0;
  return recipe;
}

void Greedy::start(const Recipe& recipe) {
  recipe_ = recipe;
  lengths_.assign(problem_.sections(), 1.0 / problem_.sections());
  factors_.clear();
  for (const Block& block : problem_.blocks) {
    factors_.push_back(recipe.size_roots ? block.rooted_size(*recipe.size_roots) : 1);
  }
}

std::vector<int> Greedy::ranking(Random& random) const {
  std::vector<double> times(lengths_.size() + 1);
  std::partial_sum(lengths_.begin(), lengths_.end(), times.begin() + 1);
  struct Rank {
    double measure;
    int64_t tie_break;
    int id;
  };
  std::vector<Rank> ranks;
  for (int id = 0; id < problem_.size(); ++id) {
    const Block& block = problem_.blocks[id];
    const double begin = recipe_.measure == Recipe::Measure::kLateEnd ? 0 : times[block.begin];
    const double end = recipe_.measure == Recipe::Measure::kEarlyBeginning ? times.back() : times[block.end];
    const int64_t tie_break = recipe_.measure == Recipe::Measure::kLength ? block.size : block.length();
    ranks.push_back({(end - begin) * factors_[id] * (1 + recipe_.noise * fraction(random)), tie_break, id});
  }
  std::ranges::stable_sort(ranks, std::greater(),
                           [](const Rank& rank) { return std::pair(rank.measure, rank.tie_break); });
  std::vector<int> order;
  for (const Rank& rank : ranks) order.push_back(rank.id);
  return order;
}

void Greedy::learn(const Offsets& offsets, int64_t goal, Random& random) {
  const double worst = problem_.height_of(offsets) - goal;
  if (worst <= 0) return;
  std::vector<double> blame(lengths_.size() + 1);
  for (int id = 0; id < problem_.size(); ++id) {
    const Block& block = problem_.blocks[id];
    const double excess = offsets[id] + block.size - goal;
    if (excess <= 0) continue;
    factors_[id] *= 1 + recipe_.promotion * fraction(random);
    blame[block.begin] += excess * excess / block.length();
    blame[block.end] -= excess * excess / block.length();
  }
  std::partial_sum(blame.begin(), blame.end(), blame.begin());
  // A block that overflows was most likely pushed up where the least room is to spare.
  double total = 0;
  for (size_t section = 0; section < lengths_.size(); ++section) {
    const double tightness = worst / (worst + 2.0 * (goal - problem_.loads[section]));
    blame[section] = std::max(blame[section], 0.0) * tightness * tightness;
    total += blame[section];
  }
  for (size_t section = 0; section < lengths_.size(); ++section) {
    lengths_[section] += recipe_.stretch * blame[section] / total;
  }
}

Offsets Greedy::pass(int64_t goal, Random& random) {
  Offsets offsets = fill_skyline(problem_, ranking(random), waiting_);
  learn(offsets, goal, random);
  work_ += 80 * int64_t{problem_.size()};
  return offsets;
}

}  // namespace meshwright::packing
