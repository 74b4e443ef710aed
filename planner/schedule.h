#pragma once

#include "ir/plan.h"

namespace meshwright {

// A bucket is sent once it holds this much, or sooner when one of its results is needed.
constexpr int64_t kBucketBytes = int64_t{8} << 20;

// Starts each collective when its source is ready, in a bucket with others of its kind, and waits for it only before
// its result is used. The other instructions keep their order.
Program schedule(const Program& program, int64_t bucket_bytes = kBucketBytes);

}  // namespace meshwright
