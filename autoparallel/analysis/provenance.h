#pragma once

#include <vector>

#include "autoparallel/analysis/signature.h"
#include "autoparallel/analysis/step.h"

namespace meshwright {

// Where one value of a step comes from.
struct Provenance {
  int maker = -1;              // The op.
  ValueId root = kNoValue;     // What it is a view, cast, slice for one micro-batch or later port of. Otherwise itself.
  bool weight = false;         // Its root is a weight.
  bool from_weight = false;    // It depends on a weight.
  bool from_gradient = false;  // It depends on a backward pass, other than by way of an updated weight.
};

// By value.
std::vector<Provenance> trace_provenance(const Step& step, const RefinedRules& refined);

}  // namespace meshwright
