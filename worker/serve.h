#pragma once

#include "worker/backend.h"

namespace meshwright {

// The whole of a worker program. Returns only if no daemon has started it, with the exit code.
int serve(std::unique_ptr<Backend> (*open)(int rank, const wire::ConfigureT& setup));

}  // namespace meshwright
