#pragma once

#include "kernels/common/kernel.h"

namespace meshwright {

// One rank's piece of a random tensor. Element i of the whole tensor comes from position i of the Philox stream with
// the given key, so it is the same whichever rank draws it, in whatever layout and on whatever device.
struct RandomPiece {
  RandomPiece(const Buffer& buffer, Seat seat, bool is_normal);

  Shape shape;
  at::ScalarType dtype;
  bool normal;
  int digits;
  Slice elements;  // Each counts as a byte.
};

}  // namespace meshwright
