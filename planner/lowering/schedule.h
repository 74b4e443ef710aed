#pragma once

#include "autoparallel/cost/cost_model.h"
#include "planner/lowering/draft.h"

namespace meshwright {

// Deals a draft's tasks to their stages. Each collective or send begins when its source is ready, in a bucket with
// others of its kind, and is waited for only before its result is used. The other tasks keep their order.
// Up to `tier_window` bytes are on their way from the next tier of memory, and as many on their way there.
Plan schedule(Draft draft, Schedule order, int64_t bucket_bytes = kBucketBytes, int64_t tier_window = 0);

}  // namespace meshwright
