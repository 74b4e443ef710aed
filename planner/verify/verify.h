#pragma once

#include "ir/plan.h"

namespace meshwright {

// Throws unless the plan is safe to run. It shares no logic with the passes that made the plan, and checks that
//  - in every micro-batch, every buffer is written once, before it is read, and is not used after it dies;
//  - an accumulator has had all its micro-batches before it is read;
//  - nothing but its own lane reads the result of a collective, or frees or overwrites its source, before the wait;
//  - each conversion is the one that its layouts call for, and each op's layouts could come from one split;
//  - every send has its receive, and the stages never wait for each other in a circle. The ranks of one stage run the
//    same instructions, so their collectives match;
//  - that holds too with a single queue on each rank, which launches sends in the stage's send_order.
void verify(const Plan& plan);
// Only its types and layouts.
void verify_layouts(const Plan& plan);

}  // namespace meshwright
