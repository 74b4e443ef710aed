#include "autoparallel/solver/priced_search.h"

#include "autoparallel/solver/blend.h"
#include "autoparallel/solver/min_plus.h"

namespace meshwright::solver {
namespace {

// A round is a few stages, each of which makes a few proposals and polishes one. Prices need many to settle.
constexpr int kStages = 2;
constexpr int kProposalsPerStage = 3;
constexpr int kPricedStages = 4;
constexpr int kProposalsPerPricedStage = 8;
constexpr int kSweepPairsPerProposal = 2;
constexpr int kRepairPasses = 14;
constexpr double kRounding = 1e-14;

}  // namespace

PricedSearch::PricedSearch(const Model& model)
    : model_(model),
      random_(1),
      messages_(model),
      trees_(model),
      prices_(model),
      proposal_(model.node_count()),
      best_(model, proposal_),
      best_score_(best_.score()) {}

bool PricedSearch::finished() const {
  if (best_score_.valid() && best_score_.cost * (1 - kRounding) <= lower_bound_) return true;
  return lower_bound_ == kInfinity;
}

void PricedSearch::run_round() {
  const bool priced = model_.moment_count() > 0;
  for (int stage = 0; stage < (priced ? kPricedStages : kStages); ++stage) {
    std::vector<int> start = propose(priced ? kProposalsPerPricedStage : kProposalsPerStage);
    if (finished()) return;
    if (stage % 2 == 1 && !last_fitting_.empty() && !last_overfull_.empty()) {
      start = blend(model_, last_fitting_, last_overfull_, prices_.charge());
    }
    polish(std::move(start));
    if (finished()) return;
  }
}

// Returns the proposal that is cheapest once it has paid twice the price of its excess.
std::vector<int> PricedSearch::propose(int count) {
  std::vector<int> most_promising;
  double least = kInfinity;
  for (; count > 0 && !finished(); --count) {
    pass_messages();
    offer(proposal_);
    std::vector<int64_t> excess = model_.excess_of(proposal_);
    const double cost = model_.cost_of(proposal_);
    prices_.follow(excess, cost);
    for (int64_t& amount : excess) amount = std::max<int64_t>(amount, 0);
    (std::ranges::count(excess, 0) == std::ssize(excess) ? last_fitting_ : last_overfull_) = proposal_;
    if (const double promise = cost + 2 * prices_.value_of(excess); most_promising.empty() || promise <= least) {
      least = promise;
      most_promising = proposal_;
    }
  }
  return most_promising;
}

void PricedSearch::offer(const std::vector<int>& choices) {
  if (choices == best_.choices()) return;
  Assignment other(model_, choices);
  const bool better = other.score() < best_score_;
  if (better) std::swap(best_, other);
  if (!best_.adopt(other.choices()) && !better) return;
  best_score_ = best_.score();
}

void PricedSearch::pass_messages() {
  const std::vector<double> costs = prices_.charge();
  const bool forward = random_.one_in(2);
  double bound = 0;
  for (int pair = 0; pair < kSweepPairsPerProposal; ++pair) {
    messages_.sweep(costs, forward);
    bound = messages_.sweep(costs, !forward);
  }
  proposal_ = messages_.decode(costs, forward);
  // High prices make this a small difference of large sums.
  const double worth_of_room = prices_.value_of(model_.room);
  lower_bound_ = std::max(lower_bound_, bound - worth_of_room * (1 + kRounding));
  if (lower_bound_ > 2 * model_.dearest) lower_bound_ = kInfinity;
}

void PricedSearch::polish(std::vector<int> choices) {
  Assignment assignment(model_, std::move(choices));
  const int all = model_.node_count();
  trees_.pass(assignment, prices_.charge(), all, random_);
  if (model_.moment_count() > 0) {
    repair(assignment);
    // As the prices fall, the room that is left goes first to the moves that save most for it.
    for (const double share : {0.7, 0.3, 0.0}) {
      trees_.pass(assignment, prices_.charge(share), random_.any_scale(all), random_);
    }
  }
  trees_.pass(assignment, model_.costs, all, random_);
  offer(assignment.choices());
}

// Raises prices ever faster, so that the cheapest ways to save room are taken first.
void PricedSearch::repair(Assignment& assignment) {
  Prices prices = prices_;
  double share = 0.2;
  for (int pass = 0; pass < kRepairPasses && !assignment.fits(); ++pass, share *= 1.7) {
    prices.raise(model_.excess_of(assignment.choices()), best_score_.cost, share);
    trees_.pass(assignment, prices.charge(), model_.node_count(), random_);
  }
}

}  // namespace meshwright::solver
