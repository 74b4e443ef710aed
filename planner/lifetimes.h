#pragma once

#include "ir/plan.h"

namespace meshwright {

// Marks each buffer as dying at its last use. A collective uses its buffers until it is waited for.
Program mark_lifetimes(Program program);

}  // namespace meshwright
