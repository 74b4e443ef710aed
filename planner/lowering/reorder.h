#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// Runs each update as soon as its gradient is ready and the backward pass has done with its weight. One that needs a
// reduction first stays at the end, so that the reduction has the whole backward pass to hide behind, unless memory is
// `tight` and the update would free the gradient.
void hoist_updates(Draft& draft, bool tight);

// For tight memory: casts and gathers weights only just before their use, and converts a saved activation for the
// backward pass only when that has come to it.
void postpone_conversions(Draft& draft);

}  // namespace meshwright
