#pragma once

#include "ops/definition.h"

namespace meshwright::ops {

struct Sum : View {
  static bool matches(const Op& op);
  // In order, for an input of that rank.
  Ints dims(size_t rank) const;
};

}  // namespace meshwright::ops
