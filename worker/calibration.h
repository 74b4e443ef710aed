#pragma once

#include "ir/hardware.h"
#include "worker/backend.h"

namespace meshwright {

struct Measurement {
  Hardware hardware;
  double core_share = 1;  // The part of the time in which the rank had a core, while it wanted one.
};

// Times small plans, on the kernels and routes that real ones use. All ranks must call it together, so that each sees
// what it gets of a shared machine or link. `cluster` has an axis of nodes and one of the devices on each.
Measurement calibrate(const Mesh& cluster, int rank, bool links_only, Backend& backend);

}  // namespace meshwright
