#pragma once

#include "planner/choosing/choice.h"

namespace meshwright {

// No plan fits the memory. The planner can go on with other segments.
class Shortage : public Error {
 public:
  using Error::Error;
};

// For a step of which even the leanest plan does not fit: the smallest limit that would do, what fills it, and how many
// devices would be enough, for which it searches again. `step` must not be held in place.
std::string explain_shortage(const Choice& leanest, Step step, const Conditions& conditions, bool updates_weights);

}  // namespace meshwright
