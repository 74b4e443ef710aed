#pragma once

#include <random>
#include <vector>

#include "autoparallel/cost/cost_model.h"
#include "autoparallel/search/candidate.h"

namespace meshwright {

// A value that stays is placed once, and the time for that is spread over this many steps.
constexpr double kExpectedSteps = 200;

struct Strategy {
  std::vector<std::vector<Signature>> signatures;  // By node of the analysis's ties, and by axis.
  std::vector<Layout> shared;  // By flow: the layout into which its values are converted once for all their users.
  // What the search made least, with all stages' work added up: that of the micro-batches, and the rest.
  double micro_batch_seconds = 0;
  double other_seconds = 0;
  // On a rank, with all stages alike: the most that the search has counted at once, and all saved activations.
  int64_t counted_bytes = 0;
  int64_t saved_bytes = 0;
  bool fits = true;  // What it counted is within the allowance.

  Layout layout(int node, std::vector<Sbp> Signature::*side, size_t operand) const;
};

// What the search may store on a rank. It counts weights, states, gradients and saved activations, but no temporaries.
struct Allowance {
  int64_t bytes = INT64_MAX;
  double kept_share = 1;  // Of the saved activations. The rest is left to recomputation.
  bool least = false;     // Memory matters, temporaries included, and time only breaks ties.
  bool offloads = false;  // What outlives a step goes to the next tier of memory and back in each, but for tables.

  bool operator==(const Allowance&) const = default;
};

// The strategy with the least predicted time that the search can find within the allowance. It solves one
// axis at a time with the others held, starting from `start` or else from all broadcast.
Strategy find_strategy(const StepAnalysis& analysis, const Candidate& candidate, const Hardware& hardware,
                       const Allowance& allowance, const Strategy* start = nullptr);

// By node: the signatures that its like had in a graph of other sizes, or null.
using Examples = std::vector<const std::vector<Signature>*>;
// Follows the examples as far as they are legal. The other nodes take what costs least between them.
Strategy adapt_strategy(const StepAnalysis& analysis, const Candidate& candidate, const Hardware& hardware,
                        const Examples& examples);

// Any legal one.
Strategy draw_strategy(const StepAnalysis& analysis, const Candidate& candidate, std::mt19937_64& random);

}  // namespace meshwright
