#include "autoparallel/solver/exhaustive.h"

#include "autoparallel/solver/min_plus.h"
#include "autoparallel/solver/timeline.h"

namespace meshwright::solver {
namespace {

class BranchAndBound {
 public:
  BranchAndBound(const Model& model, double ceiling)
      : model_(model), ceiling_(ceiling), choices_(model.node_count()), profile_(Profile::with_room(model.room)) {
    // In a reduced problem, a node with one choice has no edges and no loads.
    for (int node = 0; node < model.node_count(); ++node) {
      if (model.size(node) > 1) order_.push_back(node);
    }
    std::ranges::stable_sort(order_, std::greater(), [&](int node) { return model.arcs_of(node).size(); });
    costs_.assign(order_.size() + 1, model.costs);
  }

  std::vector<int> run() {
    visit(0, 0);
    return best_;
  }

 private:
  void visit(size_t depth, double spent) {
    if (spent >= ceiling_) return;
    if (depth == order_.size()) {
      ceiling_ = spent;
      best_ = choices_;
      return;
    }
    const std::vector<double>& costs = costs_[depth];
    double least_later = 0;
    for (size_t later = depth + 1; later < order_.size(); ++later) {
      const double* own = &costs[model_.first_choice[order_[later]]];
      least_later += own[cheapest(own, model_.size(order_[later]))];
    }
    const int node = order_[depth];
    for (int choice = 0; choice < model_.size(node); ++choice) {
      const double cost = spent + costs[model_.first_choice[node] + choice];
      if (cost + least_later >= ceiling_) continue;
      choices_[node] = choice;
      add_loads(node, 1);
      if (profile_.peak() <= 0) {
        std::vector<double>& next = costs_[depth + 1] = costs;
        for (const Model::Arc& arc : model_.arcs_of(node)) {
          add_row(&next[model_.first_choice[arc.other]], model_.row(arc, choice), model_.size(arc.other));
        }
        visit(depth + 1, cost);
      }
      add_loads(node, -1);
    }
  }

  void add_loads(int node, int sign) {
    for (const Model::Load& load : model_.loads_of(node)) {
      profile_.add(load.from, load.until, sign * model_.amounts[load.amounts + choices_[node]]);
    }
  }

  const Model& model_;
  double ceiling_;
  std::vector<int> choices_;
  Profile profile_;
  std::vector<int> order_;
  std::vector<std::vector<double>> costs_;  // By depth: the node costs, plus the edges to the nodes decided above.
  std::vector<int> best_;
};

}  // namespace

double count_combinations(const ChoiceProblem& problem) {
  double count = 1;
  for (const auto& costs : problem.nodes) count *= static_cast<double>(costs.size());
  return count;
}

double count_combinations(const Model& model) {
  double count = 1;
  for (int node = 0; node < model.node_count(); ++node) count *= model.size(node);
  return count;
}

std::vector<int> search_exhaustively(const Model& model, double ceiling) {
  return BranchAndBound(model, ceiling).run();
}

}  // namespace meshwright::solver
