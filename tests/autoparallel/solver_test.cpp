#include "autoparallel/solver/solver.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

namespace meshwright {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Recipe {
  int nodes = 8;
  int chords = 10;            // Edges beyond a ring. They may repeat, or join a node to itself.
  int forbidden_percent = 0;  // Of the entries. If positive, some edges also tie one choice to another.
  int limit_percent = 0;      // Of the peak of random choices, or 0 for no limit.
};

ChoiceProblem random_problem(int seed, const Recipe& recipe) {
  std::mt19937 random(seed);
  auto below = [&](size_t count) { return static_cast<int>(random() % count); };
  auto costs = [&](size_t count) {
    std::vector<double> drawn(count);
    for (double& cost : drawn) cost = below(100) < recipe.forbidden_percent ? kInfinity : below(100) - 20;
    return drawn;
  };
  ChoiceProblem problem;
  std::vector<int> sample;
  for (int node = 0; node < recipe.nodes; ++node) {
    problem.nodes.push_back(costs(1 + below(4)));
    sample.push_back(below(problem.nodes[node].size()));
    for (int count = below(3); count > 0; --count) {
      const int from = below(6);
      problem.usages.push_back({node, from, from + below(5), std::vector<int64_t>(problem.nodes[node].size())});
      for (int64_t& amount : problem.usages.back().amounts) amount = below(30);
    }
  }
  for (int edge = 0; edge < recipe.nodes + recipe.chords; ++edge) {
    const int a = edge % recipe.nodes;
    const int b = edge < recipe.nodes ? (a + 1) % recipe.nodes : below(recipe.nodes);
    const size_t columns = problem.nodes[b].size();
    std::vector<double> table = costs(problem.nodes[a].size() * columns);
    if (recipe.forbidden_percent > 0 && below(6) == 0) {
      std::ranges::fill(table, kInfinity);
      for (size_t row = 0; row < table.size(); row += columns) table[row + below(columns)] = below(100);
    }
    problem.edges.push_back({a, b, table});
  }
  if (recipe.limit_percent > 0) problem.usage_limit = problem.peak_of(sample) * recipe.limit_percent / 100;
  return problem;
}

double brute_force(const ChoiceProblem& problem) {
  std::vector<int> choices(problem.nodes.size());
  double best = kInfinity;
  for (size_t node = 0; node < choices.size();) {
    const double cost = problem.cost_of(choices);
    if (cost < best && problem.peak_of(choices) <= problem.usage_limit) best = cost;
    for (node = 0; node < choices.size() && ++choices[node] == std::ssize(problem.nodes[node]);) choices[node++] = 0;
  }
  return best;
}

double cost_if_it_fits(const ChoiceProblem& problem, const Solution& solution) {
  EXPECT_EQ(solution.cost, problem.cost_of(solution.choices));
  EXPECT_EQ(solution.fits, problem.peak_of(solution.choices) <= problem.usage_limit);
  return solution.fits ? solution.cost : kInfinity;
}

void expect_exact(const Recipe& recipe, double exhaustive_limit = kExhaustiveLimit) {
  for (int seed = 0; seed < 300; ++seed) {
    const ChoiceProblem problem = random_problem(seed, recipe);
    EXPECT_EQ(cost_if_it_fits(problem, solve(problem, exhaustive_limit)), brute_force(problem)) << "seed " << seed;
  }
}

// Two rails joined by rungs and to a hub. Choice 0 is fast and large, choice 1 is slow and small, and mixing costs.
ChoiceProblem ladder(int rungs) {
  ChoiceProblem problem{{{0, 0}}};
  for (int node = 1; node <= 2 * rungs; ++node) {
    problem.nodes.push_back({0, 1});
    problem.usages.push_back({node, 0, 1, {3, 1}});
    problem.edges.push_back({0, node, {0, 0, 0.125, 0}});
    if (node % 2 == 0) problem.edges.push_back({node - 1, node, {0, 4, 4, 0}});
    if (node > 2) problem.edges.push_back({node - 2, node, {0, 0.25, 0.25, 0}});
  }
  return problem;
}

TEST(ChoiceProblem, CountsAUsageFromItsStartToJustBeforeItsEnd) {
  const ChoiceProblem problem{
      {{0}, {0, 0}}, {}, {{0, 0, 2, {5}}, {1, 2, 4, {7, 1}}, {1, 1, 3, {0, 3}}, {0, 1, 1, {99}}}};
  EXPECT_EQ(problem.peak_of({0, 0}), 7);
  EXPECT_EQ(problem.peak_of({0, 1}), 8);
}

TEST(Solver, SolvesTheEmptyProblem) { EXPECT_EQ(cost_if_it_fits({}, solve({})), 0); }

TEST(Solver, IsExactOnSmallProblems) { expect_exact({.chords = 16}); }

TEST(Solver, IsExactUnderALimit) { expect_exact({.limit_percent = 90}); }

TEST(Solver, IsExactWithForbiddenEntries) { expect_exact({.forbidden_percent = 4}); }

TEST(Solver, IsExactWithForbiddenEntriesUnderALimit) {
  expect_exact({.chords = 4, .forbidden_percent = 4, .limit_percent = 100});
}

TEST(Solver, IsExactOnRingsByEliminationAlone) { expect_exact({.chords = 0}, 0); }

TEST(Solver, NeverBoundsAboveTheOptimum) {
  for (int seed = 0; seed < 300; ++seed) {
    const ChoiceProblem problem = random_problem(seed, {.forbidden_percent = seed % 3, .limit_percent = seed % 2 * 90});
    // Costs are whole numbers, so rounding the bound removes only the error of its sums.
    EXPECT_LE(std::round(solve(problem, 0).lower_bound), brute_force(problem)) << "seed " << seed;
  }
}

TEST(Solver, KeepsTinyTieBreaksBesideLargeCosts) {
  ChoiceProblem problem = ladder(500);
  for (auto& costs : problem.nodes) costs = {10 + 1e-9, 10};
  EXPECT_EQ(solve(problem).choices, std::vector<int>(problem.nodes.size(), 1));
}

TEST(Solver, SavesNoMoreRoomThanTheLimitNeeds) {
  ChoiceProblem problem = ladder(500);
  problem.usage_limit = 2000;
  const Solution solution = solve(problem);
  // Half of the nodes must be small. At best they lie together, which cuts both rails once.
  EXPECT_GE(solution.cost, 500.5);
  EXPECT_LE(cost_if_it_fits(problem, solution), 1.05 * 500.5);
  EXPECT_GE(solution.lower_bound, 0.95 * 500.5);
}

TEST(Solver, ReturnsAllowedChoicesOfLowUsageWhenNothingFits) {
  ChoiceProblem problem = ladder(50);
  problem.nodes[1][1] = kInfinity;
  problem.usage_limit = 101;
  const Solution solution = solve(problem);
  EXPECT_FALSE(solution.fits);
  EXPECT_EQ(problem.peak_of(solution.choices), 102);
  EXPECT_LT(solution.cost, kInfinity);
  EXPECT_EQ(solution.lower_bound, kInfinity);
}

TEST(Solver, MeetsItsLowerBoundOnALadder) {
  const Solution solution = solve(ladder(100), 0);
  EXPECT_EQ(solution.cost, 0);
  EXPECT_EQ(solution.lower_bound, 0);
}

TEST(Solver, GivesTheSameAnswerTwice) {
  const ChoiceProblem problem = random_problem(1, {.nodes = 200, .chords = 400, .limit_percent = 80});
  EXPECT_EQ(solve(problem).choices, solve(problem).choices);
}

}  // namespace
}  // namespace meshwright
