#pragma once

#include <span>

#include "kernels/cpu/contraction.h"

// The innermost loops of a contraction, for each width of vector.
namespace meshwright {

constexpr int64_t kLine = 16;  // The floats of a cache line.
constexpr int kTileRows = 6;
constexpr int kWidestTile = 64;
// A tile fetches one cache line for later in so many steps of its depth. The widest one's steps take twice as long.
constexpr int steps_per_fetch(int64_t width) { return width == kWidestTile ? 2 : 4; }

// A part of the result that fits in registers. It reads a where that lies, and b from a panel.
struct Tile {
  std::array<const float*, kTileRows> a;
  const int64_t* a_offsets;  // By step.
  const float* panel;        // A row of the tile's full width for each step.
  int64_t steps;
  std::array<float*, kTileRows> c;
  const float* bias;
  bool accumulates;
  const float* const* fetches;
};

struct TileKernels {
  int64_t lanes;
  int64_t width;
  int64_t most_steps;
  int64_t panel_floats;  // Of all the panels that stay in the second-level cache together.
  // By rows and by vectors, each less one.
  std::array<std::array<void (*)(const Tile&), 4>, kTileRows> multiply;
  // For a whole tile, where a's steps lie side by side, or kTileRows apart.
  void (*multiply_adjacent)(const Tile&);
  void (*multiply_interleaved)(const Tile&);
  // Makes the panels for these columns and steps of b. The last is filled up with zeros.
  void (*pack)(const float* b, std::span<const int64_t> columns, std::span<const int64_t> steps, float* panels);
};

const TileKernels& tile_kernels(Lanes lanes);

inline bool lie_side_by_side(const int64_t* offsets, int64_t count) {
  int64_t strays = 0;
  for (int64_t index = 1; index < count; ++index) strays |= offsets[index] - offsets[0] - index;
  return strays == 0;
}

}  // namespace meshwright
