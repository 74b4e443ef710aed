#pragma once

#include "ir/plan.h"

namespace meshwright {

// Throws unless the plan is safe to run. It shares no logic with the passes that made the plan, and checks that
//  - every buffer is written once, before it is read, and is not used after it dies;
//  - nothing reads the result of a collective, or frees or overwrites its source, before the wait;
//  - each conversion is the one that its layouts call for, and each op's layouts could come from one split;
//  - all ranks issue the same collectives in the same order. As each rank has one queue, they cannot deadlock.
void verify(const Plan& plan);

}  // namespace meshwright
