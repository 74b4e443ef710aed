#pragma once

#include <functional>

#include "ir/graph.h"

namespace meshwright {

// Throws unless the op is Meshwright's own, or one of ATen's that computes on tensors alone, or `from_library` accepts
// its name. The op that a probe would run is held to the same.
void require_allowed(const Op& op, const std::function<bool(const std::string&)>& from_library);

}  // namespace meshwright
