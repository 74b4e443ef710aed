#pragma once

// Where the bytes of a slice lie. GPU kernels are compiled from this same text, so it includes nothing.
#ifdef __CUDACC_RTC__
#define MESHWRIGHT_ANYWHERE __device__ __forceinline__
using int64_t = long long;
#else
#include <cstdint>
#define MESHWRIGHT_ANYWHERE inline
#endif

namespace meshwright {

// A slice's table is its number of axes, and then each axis from the innermost outwards: these words, and for each run
// how many indices come before it in the slice, and its own first index.
enum AxisWord { kAxisStride, kAxisLength, kAxisRuns, kAxisFirstRun };

template <class Index>
struct Stretch {
  Index offset;  // In the piece.
  Index length;  // So many bytes from there on follow each other in the slice too.
};

// For the byte at `position` of the packed slice. A GPU divides far sooner in an `Index` of 32 bits.
template <class Index>
MESHWRIGHT_ANYWHERE Stretch<Index> locate(const int64_t* table, Index position) {
  const int64_t* axis = table + 1;
  Index rest = position / static_cast<Index>(axis[kAxisStride]);
  const Index within = position - rest * static_cast<Index>(axis[kAxisStride]);
  Stretch<Index> found{within, 0};
  for (int64_t number = 0; number < table[0]; ++number, axis += kAxisFirstRun + 2 * axis[kAxisRuns]) {
    const auto stride = static_cast<Index>(axis[kAxisStride]);
    const auto length = static_cast<Index>(axis[kAxisLength]);
    const Index index = rest % length;
    rest /= length;
    const int64_t* run = axis + kAxisFirstRun;
    Index end = length;
    for (int64_t count = axis[kAxisRuns]; count > 1;) {
      const int64_t half = count / 2;
      const auto before = static_cast<Index>(run[2 * half]);
      if (before <= index) {
        run += 2 * half;
        count -= half;
      } else {
        end = before;
        count = half;
      }
    }
    found.offset += (static_cast<Index>(run[1]) + index - static_cast<Index>(run[0])) * stride;
    if (number == 0) found.length = (end - index) * stride - within;
  }
  return found;
}

}  // namespace meshwright
