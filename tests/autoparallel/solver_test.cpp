#include "autoparallel/solver.h"

#include <gtest/gtest.h>

#include <random>

namespace meshwright {
namespace {

// A ring, with `chords` further edges across it.
ChoiceProblem random_problem(int seed, int nodes, int chords) {
  std::mt19937 random(seed);
  auto costs = [&](size_t count) {
    std::vector<double> drawn(count);
    for (double& cost : drawn) cost = static_cast<double>(random() % 100);
    return drawn;
  };
  ChoiceProblem problem;
  for (int node = 0; node < nodes; ++node) problem.nodes.push_back(costs(1 + random() % 4));
  for (int edge = 0; edge < nodes + chords; ++edge) {
    const int a = edge % nodes;
    const int b = edge < nodes ? (a + 1) % nodes : static_cast<int>(random() % nodes);
    problem.edges.push_back({a, b, costs(problem.nodes[a].size() * problem.nodes[b].size())});
  }
  return problem;
}

double brute_force(const ChoiceProblem& problem) {
  std::vector<int> choices(problem.nodes.size());
  double best = problem.cost_of(choices);
  for (size_t node = 0; node < choices.size();) {
    if (++choices[node] == std::ssize(problem.nodes[node])) {
      choices[node++] = 0;
    } else {
      best = std::min(best, problem.cost_of(choices));
      node = 0;
    }
  }
  return best;
}

TEST(Solver, IsExactOnRings) {
  for (int seed = 0; seed < 100; ++seed) {
    const ChoiceProblem problem = random_problem(seed, 9, 0);
    EXPECT_EQ(problem.cost_of(solve(problem)), brute_force(problem)) << "seed " << seed;
  }
}

TEST(Solver, IsCloseToTheOptimumOnTangledProblems) {
  for (int seed = 0; seed < 100; ++seed) {
    const ChoiceProblem problem = random_problem(seed, 9, 16);
    EXPECT_LE(problem.cost_of(solve(problem)), 1.03 * brute_force(problem)) << "seed " << seed;
  }
}

TEST(Solver, GivesTheSameAnswerTwice) {
  const ChoiceProblem problem = random_problem(1, 200, 400);
  EXPECT_EQ(solve(problem), solve(problem));
}

}  // namespace
}  // namespace meshwright
