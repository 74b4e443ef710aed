#pragma once

#include "ir/plan.h"

namespace meshwright {

// Lists each buffer as dying at its last use. For a collective's buffers that is no sooner than the Wait.
Plan mark_lifetimes(Plan plan);

}  // namespace meshwright
