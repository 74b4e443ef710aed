#include "planner/memory/packing/packing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "autoparallel/solver/random.h"
#include "planner/memory/packing/backtracking.h"

namespace meshwright {
namespace {

using Tenants = std::vector<Allocation>;

bool live_together(const Allocation& a, const Allocation& b) {
  return std::max(a.lower, b.lower) < std::min(a.upper, b.upper);
}

testing::AssertionResult is_sound_packing(const Tenants& allocations, const Packing& packing) {
  if (packing.offsets.size() != allocations.size()) return testing::AssertionFailure() << "offsets are missing";
  int64_t height = 0;
  for (size_t a = 0; a < allocations.size(); ++a) {
    const int64_t top = packing.offsets[a] + allocations[a].bytes;
    if (packing.offsets[a] < 0) return testing::AssertionFailure() << a << " is below the arena";
    if (allocations[a].lower < allocations[a].upper) height = std::max(height, top);
    for (size_t b = 0; b < a; ++b) {
      if (live_together(allocations[a], allocations[b]) &&
          std::max(packing.offsets[a], packing.offsets[b]) < std::min(top, packing.offsets[b] + allocations[b].bytes)) {
        return testing::AssertionFailure() << a << " overlaps " << b;
      }
    }
  }
  if (height != packing.height) return testing::AssertionFailure() << "height " << packing.height << " is " << height;
  return testing::AssertionSuccess();
}

// Some have no bytes or no time.
Tenants scattered_allocations(int count, int times, int64_t alignment, solver::Random& random) {
  Tenants allocations;
  for (int id = 0; id < count; ++id) {
    const int lower = random.below(times) - times / 2;
    allocations.push_back({lower, lower + random.any_scale(times / 2) - 1, alignment * random.below(40)});
  }
  return allocations;
}

// Cuts a full arena into pieces, which therefore fit in it without a gap. Pinwheels keep the cuts from being straight.
Tenants cut_from_arena(int count, int64_t height, solver::Random& random) {
  Tenants pieces{{0, 1000, height}};
  while (std::ssize(pieces) < count) {
    Allocation& chosen = pieces[random.below(pieces.size())];
    const auto [lower, upper, bytes] = chosen;
    if (upper - lower < 8 || bytes < 8) continue;
    const int64_t early = lower + 1 + random.below((upper - lower) / 2 - 1);
    const int64_t late = upper - 1 - random.below((upper - lower) / 2 - 1);
    const int64_t below = 1 + random.below(bytes / 2 - 1);
    const int64_t above = 1 + random.below(bytes / 2 - 1);
    chosen = {early, late, bytes - below - above};
    pieces.insert(
        pieces.end(),
        {{lower, late, below}, {late, upper, bytes - above}, {early, upper, above}, {lower, early, bytes - below}});
  }
  return pieces;
}

// Activations are saved until the backward pass, which leaves gradients behind, and both passes have temporaries.
Tenants training_allocations(int ops, solver::Random& random) {
  Tenants allocations;
  auto bytes = [&] { return int64_t{1024} << random.below(6); };
  for (int forward = 0; forward < ops; ++forward) {
    const int backward = 2 * ops - forward;
    allocations.push_back({forward, random.one_in(2) ? backward + random.below(4) : forward + 2, bytes()});
    allocations.push_back({backward, random.one_in(4) ? 2 * ops + 8 : backward + 2 + random.below(4), bytes()});
  }
  return allocations;
}

Packing stacked_in_one_pile(const Tenants& allocations) {
  Packing packing;
  for (const Allocation& allocation : allocations) {
    packing.offsets.push_back(packing.height);
    packing.height += allocation.bytes;
  }
  return packing;
}

// Dropping the allocations of a lowest packing in the order of their offsets gives a packing as low.
int64_t lowest_of_all_orders(const Tenants& allocations) {
  std::vector<int> order(allocations.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<int64_t> tops(allocations.size());
  int64_t lowest = INT64_MAX;
  do {
    for (size_t at = 0; at < order.size(); ++at) {
      tops[at] = 0;
      for (size_t under = 0; under < at; ++under) {
        if (live_together(allocations[order[at]], allocations[order[under]]))
          tops[at] = std::max(tops[at], tops[under]);
      }
      tops[at] += allocations[order[at]].bytes;
    }
    lowest = std::min(lowest, std::ranges::max(tops));
  } while (std::ranges::next_permutation(order).found);
  return lowest;
}

// Tenants that come and go so that the live bytes are always `bytes`, which a packing often cannot match.
Tenants always_full(int count, int64_t bytes, solver::Random& random) {
  Tenants allocations;
  int64_t free = bytes;
  int64_t time = 0;
  for (; std::ssize(allocations) < count; ++time) {
    for (Allocation& allocation : allocations) {
      if (allocation.upper != INT64_MAX || random.one_in(2)) continue;
      allocation.upper = time;
      free += allocation.bytes;
    }
    for (; free > 0 && std::ssize(allocations) < count; free -= allocations.back().bytes) {
      allocations.push_back({time, INT64_MAX, std::min<int64_t>(free, 1 + random.below(bytes - 1))});
    }
  }
  return allocations;
}

// The live peak is 4 and the least height is 5.
Tenants needing_a_gap() {
  return {{0, 1, 3}, {0, 3, 1}, {1, 2, 2}, {1, 4, 1}, {2, 5, 1}, {2, 3, 1}, {3, 4, 2}, {4, 5, 3}};
}

Tenants nudged(Tenants allocations, solver::Random& random) {
  for (Allocation& allocation : allocations) {
    allocation.bytes = 8 * allocation.bytes + random.below(3) - 1;
    allocation.upper += random.one_in(16) ? 1 : 0;
  }
  return allocations;
}

TEST(Packing, ATenantMayMoveInWhenAnotherLeaves) {
  const Tenants allocations{{0, 2, 8}, {2, 4, 8}, {1, 3, 4}};
  EXPECT_EQ(live_peak(allocations), 12);
  EXPECT_EQ(pack(allocations).height, 12);
}

TEST(Packing, TenantsWithoutBytesOrTimeTakeNoRoom) {
  EXPECT_EQ(compress({}, pack({}), 0, 1).height, 0);
  const Tenants allocations{{0, 9, 0}, {3, 3, 64}};
  EXPECT_EQ(live_peak(allocations), 0);
  const Packing packing = compress(allocations, pack(allocations), 0, 1);
  EXPECT_EQ(packing.height, 0);
  EXPECT_EQ(packing.offsets, (std::vector<int64_t>{0, 0}));
}

TEST(Packing, TenantsNeverOverlapAndKeepTheirAlignment) {
  solver::Random random(1);
  for (int round = 0; round < 60; ++round) {
    const Tenants allocations = scattered_allocations(random.any_scale(512), 2 + random.any_scale(256), 64, random);
    const Packing start = pack(allocations);
    const Packing end = compress(allocations, start, 0, 0.004);
    EXPECT_LE(end.height, start.height);
    EXPECT_GE(end.height, live_peak(allocations));
    for (const Packing& packing : {start, end}) {
      ASSERT_TRUE(is_sound_packing(allocations, packing)) << "round " << round;
      EXPECT_TRUE(std::ranges::all_of(packing.offsets, [](int64_t offset) { return offset % 64 == 0; }));
    }
  }
}

TEST(Packing, TheLargestSizesAndTimesDoNotOverflow) {
  solver::Random random(2);
  Tenants allocations = cut_from_arena(40, 1000, random);
  const int64_t scale = kMostAllocatedBytes / stacked_in_one_pile(allocations).height;
  for (Allocation& allocation : allocations) {
    allocation.bytes *= scale;
    if (allocation.lower == 0) allocation.lower = INT64_MIN;
    if (allocation.upper == 1000) allocation.upper = INT64_MAX;
  }
  const Packing packing = compress(allocations, stacked_in_one_pile(allocations), 0, 1);
  EXPECT_TRUE(is_sound_packing(allocations, packing));
  EXPECT_EQ(packing.height, 1000 * scale);
}

TEST(Packing, ATrainingStepPacksNearItsLivePeakWithoutSearch) {
  solver::Random random(3);
  const Tenants allocations = training_allocations(1000, random);
  const Packing packing = pack(allocations);
  EXPECT_TRUE(is_sound_packing(allocations, packing));
  EXPECT_LE(packing.height, live_peak(allocations) * 101 / 100);
}

TEST(Packing, CompressingAFewTenantsIsOptimal) {
  solver::Random random(4);
  for (int round = 0; round < 40; ++round) {
    const Tenants allocations = always_full(7, 5 + random.below(8), random);
    const Packing packing = compress(allocations, stacked_in_one_pile(allocations), 0, 1);
    ASSERT_TRUE(is_sound_packing(allocations, packing)) << "round " << round;
    ASSERT_EQ(packing.height, lowest_of_all_orders(allocations)) << "round " << round;
  }
}

// The other methods would hide a rule that prunes too much.
TEST(Packing, BacktrackingAloneFindsTheLeastHeightAndProvesIt) {
  using Outcome = packing::Backtracking::Outcome;
  solver::Random random(8);
  int above_the_peak = 0;
  for (int round = 0; round < 60; ++round) {
    const Tenants allocations = round % 2 == 0 ? always_full(7, 6, random) : nudged(needing_a_gap(), random);
    const packing::Problem problem(allocations);
    const packing::Site site{problem.blocks, std::vector<int64_t>(problem.sections())};
    const int64_t least = lowest_of_all_orders(allocations) / problem.grain;
    above_the_peak += least > problem.peak ? 1 : 0;
    packing::Backtracking enough(site, least, random);
    ASSERT_EQ(enough.search(INT32_MAX), Outcome::kFits) << "round " << round;
    EXPECT_TRUE(is_sound_packing(allocations, problem.packing_of(enough.offsets())));
    EXPECT_EQ(problem.height_of(enough.offsets()), least);
    EXPECT_EQ(packing::Backtracking(site, least - 1, random).search(INT32_MAX), Outcome::kCannotFit);
  }
  EXPECT_GT(above_the_peak, 5);
}

TEST(Packing, CompressingRestoresAnArenaThatWasCutUp) {
  solver::Random random(5);
  int missed_without_search = 0;
  for (int round = 0; round < 10; ++round) {
    const Tenants allocations = cut_from_arena(60, 4096, random);
    const Packing start = pack(allocations);
    missed_without_search += start.height > 4096;
    const Packing end = compress(allocations, start, 0, 2);
    EXPECT_TRUE(is_sound_packing(allocations, end));
    EXPECT_EQ(end.height, 4096) << "round " << round;
  }
  EXPECT_GE(missed_without_search, 5);
}

TEST(Packing, CompressingStopsWhenNothingLowerExists) {
  const Tenants allocations = needing_a_gap();
  EXPECT_EQ(live_peak(allocations), 4);
  EXPECT_EQ(compress(allocations, stacked_in_one_pile(allocations), 0, 1e6).height, 5);
}

TEST(Packing, EqualQuestionsGetEqualAnswers) {
  solver::Random random(6);
  const Tenants allocations = always_full(3000, 1000, random);
  const Packing start = pack(allocations);
  EXPECT_EQ(pack(allocations).offsets, start.offsets);
  const Packing end = compress(allocations, start, 0, 0.05);
  EXPECT_TRUE(is_sound_packing(allocations, end));
  EXPECT_LT(end.height, start.height);
  EXPECT_EQ(compress(allocations, start, 0, 0.05).offsets, end.offsets);
}

TEST(Packing, CompressingStopsWhenThePackingIsGoodEnoughOrEffortIsSpent) {
  solver::Random random(7);
  const Tenants allocations = always_full(3000, 1000, random);
  const Packing start = stacked_in_one_pile(allocations);
  EXPECT_EQ(compress(allocations, start, start.height, 1e6).offsets, start.offsets);
  EXPECT_EQ(compress(allocations, start, 0, 0).offsets, start.offsets);
  const Packing end = compress(allocations, start, 3000, 1e6);
  EXPECT_LE(end.height, 3000);
  EXPECT_GT(end.height, live_peak(allocations));
}

}  // namespace
}  // namespace meshwright
