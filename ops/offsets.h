#pragma once

#include "ops/definition.h"

namespace meshwright {

// Whether an op's argument is a position, such as a slice's start. No plan depends on the value of one.
bool is_offset(const Op& op, size_t arg);

}  // namespace meshwright
