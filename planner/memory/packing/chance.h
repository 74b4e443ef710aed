#pragma once

#include <cstddef>

#include "autoparallel/solver/random.h"

namespace meshwright::packing {

using solver::Random;

// From 0 up to but not including 1.
inline double fraction(Random& random) { return static_cast<double>(random.next() >> 11) * 0x1p-53; }

}  // namespace meshwright::packing
