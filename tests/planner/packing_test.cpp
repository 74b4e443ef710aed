#include "planner/packing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "autoparallel/solver/random.h"
#include "planner/packing/backtracking.h"

namespace meshwright {
namespace {

using Tenants = std::vector<Tenant>;

bool live_together(const Tenant& a, const Tenant& b) { return std::max(a.lower, b.lower) < std::min(a.upper, b.upper); }

testing::AssertionResult is_sound_packing(const Tenants& tenants, const Packing& packing) {
  if (packing.offsets.size() != tenants.size()) return testing::AssertionFailure() << "offsets are missing";
  int64_t height = 0;
  for (size_t a = 0; a < tenants.size(); ++a) {
    const int64_t top = packing.offsets[a] + tenants[a].bytes;
    if (packing.offsets[a] < 0) return testing::AssertionFailure() << a << " is below the arena";
    if (tenants[a].lower < tenants[a].upper) height = std::max(height, top);
    for (size_t b = 0; b < a; ++b) {
      if (live_together(tenants[a], tenants[b]) &&
          std::max(packing.offsets[a], packing.offsets[b]) < std::min(top, packing.offsets[b] + tenants[b].bytes)) {
        return testing::AssertionFailure() << a << " overlaps " << b;
      }
    }
  }
  if (height != packing.height) return testing::AssertionFailure() << "height " << packing.height << " is " << height;
  return testing::AssertionSuccess();
}

// Some have no bytes or no time.
Tenants scattered_tenants(int count, int times, int64_t alignment, solver::Random& random) {
  Tenants tenants;
  for (int id = 0; id < count; ++id) {
    const int lower = random.below(times) - times / 2;
    tenants.push_back({lower, lower + random.any_scale(times / 2) - 1, alignment * random.below(40)});
  }
  return tenants;
}

// Cuts a full arena into pieces, which therefore fit in it without a gap. Pinwheels keep the cuts from being straight.
Tenants cut_from_arena(int count, int64_t height, solver::Random& random) {
  Tenants pieces{{0, 1000, height}};
  while (std::ssize(pieces) < count) {
    Tenant& chosen = pieces[random.below(pieces.size())];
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
Tenants training_tenants(int ops, solver::Random& random) {
  Tenants tenants;
  auto bytes = [&] { return int64_t{1024} << random.below(6); };
  for (int forward = 0; forward < ops; ++forward) {
    const int backward = 2 * ops - forward;
    tenants.push_back({forward, random.one_in(2) ? backward + random.below(4) : forward + 2, bytes()});
    tenants.push_back({backward, random.one_in(4) ? 2 * ops + 8 : backward + 2 + random.below(4), bytes()});
  }
  return tenants;
}

Packing stacked_in_one_pile(const Tenants& tenants) {
  Packing packing;
  for (const Tenant& tenant : tenants) {
    packing.offsets.push_back(packing.height);
    packing.height += tenant.bytes;
  }
  return packing;
}

// Dropping the tenants of a lowest packing in the order of their offsets gives a packing as low.
int64_t lowest_of_all_orders(const Tenants& tenants) {
  std::vector<int> order(tenants.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<int64_t> tops(tenants.size());
  int64_t lowest = INT64_MAX;
  do {
    for (size_t at = 0; at < order.size(); ++at) {
      tops[at] = 0;
      for (size_t under = 0; under < at; ++under) {
        if (live_together(tenants[order[at]], tenants[order[under]])) tops[at] = std::max(tops[at], tops[under]);
      }
      tops[at] += tenants[order[at]].bytes;
    }
    lowest = std::min(lowest, std::ranges::max(tops));
  } while (std::ranges::next_permutation(order).found);
  return lowest;
}

// Tenants that come and go so that the live bytes are always `bytes`, which a packing often cannot match.
Tenants always_full(int count, int64_t bytes, solver::Random& random) {
  Tenants tenants;
  int64_t free = bytes;
  int64_t time = 0;
  for (; std::ssize(tenants) < count; ++time) {
    for (Tenant& tenant : tenants) {
      if (tenant.upper != INT64_MAX || random.one_in(2)) continue;
      tenant.upper = time;
      free += tenant.bytes;
    }
    for (; free > 0 && std::ssize(tenants) < count; free -= tenants.back().bytes) {
      tenants.push_back({time, INT64_MAX, std::min<int64_t>(free, 1 + random.below(bytes - 1))});
    }
  }
  return tenants;
}

// The live peak is 4 and the least height is 5.
Tenants needing_a_gap() {
  return {{0, 1, 3}, {0, 3, 1}, {1, 2, 2}, {1, 4, 1}, {2, 5, 1}, {2, 3, 1}, {3, 4, 2}, {4, 5, 3}};
}

Tenants nudged(Tenants tenants, solver::Random& random) {
  for (Tenant& tenant : tenants) {
    tenant.bytes = 8 * tenant.bytes + random.below(3) - 1;
    tenant.upper += random.one_in(16) ? 1 : 0;
  }
  return tenants;
}

TEST(Packing, ATenantMayMoveInWhenAnotherLeaves) {
  const Tenants tenants{{0, 2, 8}, {2, 4, 8}, {1, 3, 4}};
  EXPECT_EQ(live_peak(tenants), 12);
  EXPECT_EQ(pack(tenants).height, 12);
}

TEST(Packing, TenantsWithoutBytesOrTimeTakeNoRoom) {
  EXPECT_EQ(compress({}, pack({}), 0, 1).height, 0);
  const Tenants tenants{{0, 9, 0}, {3, 3, 64}};
  EXPECT_EQ(live_peak(tenants), 0);
  const Packing packing = compress(tenants, pack(tenants), 0, 1);
  EXPECT_EQ(packing.height, 0);
  EXPECT_EQ(packing.offsets, (std::vector<int64_t>{0, 0}));
}

TEST(Packing, TenantsNeverOverlapAndKeepTheirAlignment) {
  solver::Random random(1);
  for (int round = 0; round < 60; ++round) {
    const Tenants tenants = scattered_tenants(random.any_scale(512), 2 + random.any_scale(256), 64, random);
    const Packing start = pack(tenants);
    const Packing end = compress(tenants, start, 0, 0.004);
    EXPECT_LE(end.height, start.height);
    EXPECT_GE(end.height, live_peak(tenants));
    for (const Packing& packing : {start, end}) {
      ASSERT_TRUE(is_sound_packing(tenants, packing)) << "round " << round;
      EXPECT_TRUE(std::ranges::all_of(packing.offsets, [](int64_t offset) { return offset % 64 == 0; }));
    }
  }
}

TEST(Packing, TheLargestSizesAndTimesDoNotOverflow) {
  solver::Random random(2);
  Tenants tenants = cut_from_arena(40, 1000, random);
  const int64_t scale = kMostTenantBytes / stacked_in_one_pile(tenants).height;
  for (Tenant& tenant : tenants) {
    tenant.bytes *= scale;
    if (tenant.lower == 0) tenant.lower = INT64_MIN;
    if (tenant.upper == 1000) tenant.upper = INT64_MAX;
  }
  const Packing packing = compress(tenants, stacked_in_one_pile(tenants), 0, 1);
  EXPECT_TRUE(is_sound_packing(tenants, packing));
  EXPECT_EQ(packing.height, 1000 * scale);
}

TEST(Packing, ATrainingStepPacksNearItsLivePeakWithoutSearch) {
  solver::Random random(3);
  const Tenants tenants = training_tenants(1000, random);
  const Packing packing = pack(tenants);
  EXPECT_TRUE(is_sound_packing(tenants, packing));
  EXPECT_LE(packing.height, live_peak(tenants) * 101 / 100);
}

TEST(Packing, CompressingAFewTenantsIsOptimal) {
  solver::Random random(4);
  for (int round = 0; round < 40; ++round) {
    const Tenants tenants = always_full(7, 5 + random.below(8), random);
    const Packing packing = compress(tenants, stacked_in_one_pile(tenants), 0, 1);
    ASSERT_TRUE(is_sound_packing(tenants, packing)) << "round " << round;
    ASSERT_EQ(packing.height, lowest_of_all_orders(tenants)) << "round " << round;
  }
}

// The other methods would hide a rule that prunes too much.
TEST(Packing, BacktrackingAloneFindsTheLeastHeightAndProvesIt) {
  using Outcome = packing::Backtracking::Outcome;
  solver::Random random(8);
  int above_the_peak = 0;
  for (int round = 0; round < 60; ++round) {
    const Tenants tenants = round % 2 == 0 ? always_full(7, 6, random) : nudged(needing_a_gap(), random);
    const packing::Problem problem(tenants);
    const packing::Site site{problem.blocks, std::vector<int64_t>(problem.sections())};
    const int64_t least = lowest_of_all_orders(tenants) / problem.grain;
    above_the_peak += least > problem.peak ? 1 : 0;
    packing::Backtracking enough(site, least, random);
    ASSERT_EQ(enough.search(INT32_MAX), Outcome::kFits) << "round " << round;
    EXPECT_TRUE(is_sound_packing(tenants, problem.packing_of(enough.offsets())));
    EXPECT_EQ(problem.height_of(enough.offsets()), least);
    EXPECT_EQ(packing::Backtracking(site, least - 1, random).search(INT32_MAX), Outcome::kCannotFit);
  }
  EXPECT_GT(above_the_peak, 5);
}

TEST(Packing, CompressingRestoresAnArenaThatWasCutUp) {
  solver::Random random(5);
  int missed_without_search = 0;
  for (int round = 0; round < 10; ++round) {
    const Tenants tenants = cut_from_arena(60, 4096, random);
    const Packing start = pack(tenants);
    missed_without_search += start.height > 4096;
    const Packing end = compress(tenants, start, 0, 2);
    EXPECT_TRUE(is_sound_packing(tenants, end));
    EXPECT_EQ(end.height, 4096) << "round " << round;
  }
  EXPECT_GE(missed_without_search, 5);
}

TEST(Packing, CompressingStopsWhenNothingLowerExists) {
  const Tenants tenants = needing_a_gap();
  EXPECT_EQ(live_peak(tenants), 4);
  EXPECT_EQ(compress(tenants, stacked_in_one_pile(tenants), 0, 1e6).height, 5);
}

TEST(Packing, EqualQuestionsGetEqualAnswers) {
  solver::Random random(6);
  const Tenants tenants = always_full(3000, 1000, random);
  const Packing start = pack(tenants);
  EXPECT_EQ(pack(tenants).offsets, start.offsets);
  const Packing end = compress(tenants, start, 0, 0.05);
  EXPECT_TRUE(is_sound_packing(tenants, end));
  EXPECT_LT(end.height, start.height);
  EXPECT_EQ(compress(tenants, start, 0, 0.05).offsets, end.offsets);
}

TEST(Packing, CompressingStopsWhenThePackingIsGoodEnoughOrEffortIsSpent) {
  solver::Random random(7);
  const Tenants tenants = always_full(3000, 1000, random);
  const Packing start = stacked_in_one_pile(tenants);
  EXPECT_EQ(compress(tenants, start, start.height, 1e6).offsets, start.offsets);
  EXPECT_EQ(compress(tenants, start, 0, 0).offsets, start.offsets);
  const Packing end = compress(tenants, start, 3000, 1e6);
  EXPECT_LE(end.height, 3000);
  EXPECT_GT(end.height, live_peak(tenants));
}

}  // namespace
}  // namespace meshwright
