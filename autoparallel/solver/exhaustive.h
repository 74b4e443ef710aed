#pragma once

#include "autoparallel/solver/model.h"

namespace meshwright::solver {

double count_combinations(const ChoiceProblem& problem);
double count_combinations(const Model& model);

// Branch and bound. Returns the cheapest choices that fit and cost less than `ceiling`, or an empty list.
std::vector<int> search_exhaustively(const Model& model, double ceiling);

}  // namespace meshwright::solver
