#pragma once

#include <vector>

#include "autoparallel/analysis/step_analysis.h"
#include "autoparallel/search/candidate.h"

namespace meshwright {

// Every signature that a node may take on one axis, beside those in `chosen` on the others. A port's has its slot's
// state as the one input and the one output. `places` are as Tables::deal gives them.
std::vector<Signature> legal_options(const StepAnalysis& analysis, int node, const Candidate& candidate, size_t axis,
                                     const std::vector<Signature>& chosen, const std::vector<int>& places);

// Keeps those most like a signature that the same op had with other sizes.
void imitate(const Signature& example, std::vector<Signature>& options);

// Strikes out those that do not serve the axis's role and the ZeRO level, as far as any is left.
void narrow_options(const StepAnalysis& analysis, int node, const Candidate& candidate, size_t axis,
                    std::vector<Signature>& options);

}  // namespace meshwright
