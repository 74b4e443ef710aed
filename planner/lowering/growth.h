#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// Where an output is a resident input with a part joined to its end, as a cache of keys is, it lets that input grow in
// place. In a plan for a range of sizes, whose bound gives the room, that saves copying it. In any plan it saves
// holding it twice.
void grow_in_place(Draft& draft, const std::vector<GraphInput>& inputs);

}  // namespace meshwright
