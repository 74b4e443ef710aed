#pragma once

#include "autoparallel/solver/message_passing.h"
#include "autoparallel/solver/prices.h"
#include "autoparallel/solver/tree_search.h"

namespace meshwright::solver {

// Searches a whole model. Message passing proposes choices under prices that follow their excess, which gives a lower
// bound. Tree search makes the proposals fit and improves them, and their good parts are fused into the best answer.
class PricedSearch {
 public:
  // No moment of the model may have negative room.
  explicit PricedSearch(const Model& model);

  void run_round();
  void offer(const std::vector<int>& choices);

  const Assignment& best() const { return best_; }
  const Score& best_score() const { return best_score_; }
  // Infinite once it is known that nothing allowed fits.
  double lower_bound() const { return lower_bound_; }
  bool finished() const;

 private:
  std::vector<int> propose(int count);
  void pass_messages();
  void polish(std::vector<int> choices);
  void repair(Assignment& assignment);

  const Model& model_;
  Random random_;
  MessagePassing messages_;
  TreeSearch trees_;
  Prices prices_;
  std::vector<int> proposal_;
  std::vector<int> last_fitting_;  // Of the proposals. Empty until there is one.
  std::vector<int> last_overfull_;
  Assignment best_;
  Score best_score_;
  double lower_bound_ = 0;
};

}  // namespace meshwright::solver
