#pragma once

#include "autoparallel/search.h"
#include "ir/plan.h"

namespace meshwright {

// Makes each rank's program from the shared one, with the sizes and work of that rank's pieces.
Plan specialise(const Program& shared, const Analysis& analysis, const Strategy& strategy);

}  // namespace meshwright
