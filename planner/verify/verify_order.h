#pragma once

#include "ir/plan.h"

namespace meshwright {

// Throws unless the plan ends even if each rank has a single queue, in which a send holds up all else until its other
// end is running too. Further queues, buffers and launches that do not block can only let a rank go on sooner.
void verify_order(const Plan& plan);

}  // namespace meshwright
