#include "autoparallel/solver/solver.h"

#include <optional>

#include "autoparallel/solver/exhaustive.h"
#include "autoparallel/solver/frugal.h"
#include "autoparallel/solver/min_plus.h"
#include "autoparallel/solver/priced_search.h"
#include "autoparallel/solver/reduction.h"

namespace meshwright {
namespace solver {
namespace {

using Limit = Reduction::Limit;

// Trying this many combinations takes no longer than a priced search of a modest problem.
constexpr double kCheapCombinations = 1 << 12;

// Without choices if it is known that nothing allowed fits.
struct Attempt {
  std::optional<std::vector<int>> choices;
  double lower_bound = kInfinity;
};

Attempt search_model(const Model& model, double exhaustive_limit) {
  if (std::ranges::any_of(model.room, [](int64_t room) { return room < 0; })) return {};
  PricedSearch search(model);
  search.run_round();
  if (!search.finished() && count_combinations(model) <= exhaustive_limit) {
    const double ceiling = search.best_score().valid() ? search.best_score().cost : model.forbidden;
    if (const auto better = search_exhaustively(model, ceiling); !better.empty()) search.offer(better);
    return search.best_score().valid() ? Attempt{search.best().choices(), search.best_score().cost} : Attempt{};
  }
  if (search.lower_bound() == kInfinity) return {};
  return {search.best().choices(), search.lower_bound()};
}

Attempt attempt(const ChoiceProblem& problem, Limit limit, double exhaustive_limit) {
  const Reduction reduction(problem, limit);
  if (reduction.hopeless()) return {};
  const Model model(reduction.core());
  // A large problem may shrink to a hard knapsack, which must not take longer than the priced search.
  if (count_combinations(problem) > exhaustive_limit) exhaustive_limit = std::min(exhaustive_limit, kCheapCombinations);
  const Attempt found = search_model(model, exhaustive_limit);
  if (!found.choices) return {};
  return {reduction.expand(*found.choices), reduction.settled_cost() + model.base_cost + found.lower_bound};
}

// Keeps the best of several attempts at one problem.
class Judge {
 public:
  explicit Judge(const ChoiceProblem& problem) : problem_(problem) {}

  void consider(std::vector<int> choices) {
    const double cost = problem_.cost_of(choices);
    const int64_t peak = problem_.peak_of(choices);
    const bool fits = peak <= problem_.usage_limit;
    const Score score{cost < kInfinity ? 0 : 1, fits ? 0 : peak - problem_.usage_limit, cost};
    if (score_ && *score_ <= score) return;
    score_ = score;
    best_ = {std::move(choices), cost, 0, fits};
  }

  void consider(Attempt found) {
    lower_bound_ = std::max(lower_bound_, found.lower_bound);
    if (found.choices) consider(std::move(*found.choices));
  }

  bool has_valid() const { return score_ && score_->valid(); }

  Solution finish() {
    best_.lower_bound = has_valid() ? std::min(lower_bound_, best_.cost) : lower_bound_;
    return std::move(best_);
  }

 private:
  const ChoiceProblem& problem_;
  std::optional<Score> score_;
  Solution best_;
  double lower_bound_ = -kInfinity;
};

}  // namespace
}  // namespace solver

Solution solve(const ChoiceProblem& problem, double exhaustive_limit) {
  using solver::attempt;
  using solver::Limit;
  solver::Judge judge(problem);
  // Without the limit far more nodes can be eliminated, and often it does not bind.
  judge.consider(attempt(problem, Limit::kIgnore, exhaustive_limit));
  if (judge.has_valid()) return judge.finish();
  judge.consider(attempt(problem, Limit::kObey, exhaustive_limit));
  if (!judge.has_valid()) {
    auto frugal = attempt(solver::frugal_version(problem), Limit::kIgnore, exhaustive_limit).choices;
    judge.consider(frugal ? std::move(*frugal) : solver::least_usage_by_node(problem));
  }
  return judge.finish();
}

}  // namespace meshwright
