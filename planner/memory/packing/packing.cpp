#include "planner/memory/packing/packing.h"

#include <array>
#include <bit>

#include "planner/memory/packing/compression.h"

namespace meshwright {
namespace {

using packing::Recipe;

// A unit of work is about one step of an inner loop.
constexpr double kWorkPerEffort = 5e8;
constexpr double kMostEffort = 1e9;
// Only the largest problems run out of this, and they get fewer passes.
constexpr int64_t kMostPackingWork = 300'000'000;

// Each with its number of passes.
constexpr std::array<std::pair<Recipe, int>, 4> kQuickRecipes{{{{.size_roots = 0}, 1},
                                                               {{}, 3},
                                                               {{.measure = Recipe::Measure::kEarlyBeginning}, 1},
                                                               {{.measure = Recipe::Measure::kLateEnd}, 1}}};

}  // namespace

int64_t live_peak(std::span<const Allocation> allocations) {
  const packing::Problem problem(allocations);
  return problem.peak * problem.grain;
}

Packing pack(std::span<const Allocation> allocations) {
  const packing::Problem problem(allocations);
  packing::Greedy greedy(problem);
  packing::Random random(0);
  packing::Offsets best;
  int64_t height = INT64_MAX;
  for (const auto& [recipe, passes] : kQuickRecipes) {
    greedy.start(recipe);
    for (int pass = 0; pass < passes && height > problem.peak && greedy.work() < kMostPackingWork; ++pass) {
      packing::Offsets offsets = greedy.pass(problem.peak, random);
      if (problem.height_of(offsets) >= height) continue;
      best = std::move(offsets);
      height = problem.height_of(best);
    }
  }
  return problem.packing_of(best);
}

Packing compress(std::span<const Allocation> allocations, Packing start, int64_t good_enough, double effort) {
  if (start.height <= good_enough || !(effort > 0)) return start;
  const packing::Problem problem(allocations);
  const int64_t goal = std::max(good_enough / problem.grain, problem.peak);
  // A caller that tries again with another effort should not get the same attempts again.
  packing::Compression compression(problem, problem.offsets_of(start), goal, std::bit_cast<uint64_t>(effort));
  return problem.packing_of(compression.run(static_cast<int64_t>(std::min(effort, kMostEffort) * kWorkPerEffort)));
}

}  // namespace meshwright
