#pragma once

#include "ir/plan.h"

namespace meshwright {

// Puts the instructions of each stretch that runs in chunks side by side, and gives them a pass for each chunk.
void form_loops(Plan& plan, int chunks);

}  // namespace meshwright
