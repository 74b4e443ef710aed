#pragma once

#include "ir/plan.h"

namespace meshwright {

// Plays through every micro-batch of a stage whose order has been verified. Throws unless all that is in use at one
// time lies apart, and within the arena or an input.
void verify_memory(const Plan& plan, const Stage& stage);

}  // namespace meshwright
