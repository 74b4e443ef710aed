#pragma once

// What the code that formula_source.cpp writes is built from.
//
// That code is a Body: a thread's work on kWidth neighbouring positions of a walk. The words begin with the walk's
// rows, its columns, and its sizes from the outermost dimension inwards.
#include "kernels/cuda/common.cuh"

enum WalkWord { kRows, kColumns, kFirstSize };

template <class Index, int kDims>
struct Place {
  Index at[kDims];

  MESHWRIGHT_ANYWHERE Place(const int64_t* words, Index position) {
    for (int dim = kDims - 1; dim > 0; --dim) {
      const auto size = static_cast<Index>(words[kFirstSize + dim]);
      const Index rest = position / size;
      at[dim] = position - rest * size;
      position = rest;
    }
    at[0] = position;
  }
  MESHWRIGHT_ANYWHERE void advance(const int64_t* words) {
    bool carry = true;
    for (int dim = kDims - 1; dim >= 0; --dim) {
      at[dim] += carry;
      carry = dim > 0 && at[dim] == static_cast<Index>(words[kFirstSize + dim]);
      if (carry) at[dim] = 0;
    }
  }
  MESHWRIGHT_ANYWHERE Index offset(const int64_t* strides) const {
    Index total = 0;
    for (int dim = 0; dim < kDims; ++dim) total += at[dim] * static_cast<Index>(strides[dim]);
    return total;
  }
};

// How a thread's elements of an operand lie. In the order of Access in formula_source.h.
enum Access { kDense, kSideBySide, kRepeated, kScattered };

// An operand's words are its address and, unless it is dense, its strides.
template <class Index, int kDims, int kWidth>
struct Cursor {
  const int64_t* words;
  Index first;
  int count;  // Fewer than kWidth only at the very end.
  Place<Index, kDims> place{words, first};

  template <Access kAccess, class Visit>
  MESHWRIGHT_ANYWHERE void each(const int64_t* operand, Visit visit) const {
    Place<Index, kDims> next = place;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane, next.advance(words)) {
      if (lane < count) visit(lane, kAccess == kDense ? first + lane : next.offset(operand + 1));
    }
  }

  template <class Format, Access kAccess, class Real>
  MESHWRIGHT_ANYWHERE void load(const int64_t* operand, Real (&lanes)[kWidth]) const {
    using Stored = typename Format::Stored;
    const auto* data = reinterpret_cast<const Stored*>(operand[0]);
    if (kAccess == kRepeated) {
      const Real value = Format::load(data[place.offset(operand + 1)]);
      for (Real& lane : lanes) lane = value;
    } else if (kAccess == kSideBySide || (kAccess == kDense && count == kWidth)) {
      const auto vector = *reinterpret_cast<const Vector<Stored, kWidth>*>(
          data + (kAccess == kDense ? first : place.offset(operand + 1)));
      for (int lane = 0; lane < kWidth; ++lane) lanes[lane] = Format::load(vector.lanes[lane]);
    } else {
      for (Real& lane : lanes) lane = 0;
      each<kAccess>(operand, [&](int lane, Index offset) { lanes[lane] = Format::load(data[offset]); });
    }
  }

  template <class Format, Access kAccess, class Real>
  MESHWRIGHT_ANYWHERE void store(const int64_t* operand, const Real (&lanes)[kWidth]) const {
    using Stored = typename Format::Stored;
    auto* data = reinterpret_cast<Stored*>(operand[0]);
    if (kAccess == kSideBySide || (kAccess == kDense && count == kWidth)) {
      Vector<Stored, kWidth> vector;
      for (int lane = 0; lane < kWidth; ++lane) vector.lanes[lane] = Format::store(lanes[lane]);
      *reinterpret_cast<Vector<Stored, kWidth>*>(data + (kAccess == kDense ? first : place.offset(operand + 1))) =
          vector;
    } else {
      each<kAccess>(operand, [&](int lane, Index offset) { data[offset] = Format::store(lanes[lane]); });
    }
  }
};

template <class Real>
MESHWRIGHT_ANYWHERE Real number(const int64_t* word) {
  return *reinterpret_cast<const Real*>(word);
}

template <class Real>
__device__ __noinline__ Real any_power(Real base, Real exponent) {
  return pow(base, exponent);
}

// For an exponent that is the same for all elements, and so nearly always one of a few.
template <class Real>
MESHWRIGHT_ANYWHERE Real power(Real base, Real exponent) {
  if (exponent == 2) return base * base;
  if (exponent == 3) return base * base * base;
  if (exponent == 1) return base;
  if (exponent == -1) return 1 / base;
  if (exponent == -2) return 1 / (base * base);
  if (exponent == Real{0.5}) return sqrt(base);
  if (exponent == Real{-0.5}) return 1 / sqrt(base);
  return any_power(base, exponent);
}

// Each row of blocks takes one member.
template <class Body>
MESHWRIGHT_ANYWHERE void map(const int64_t* all) {
  using Index = typename Body::Index;
  const int64_t* words = Body::kMembers == 1 ? all : all + blockIdx.y * Body::kWords;
  const Index first = thread_number<Index>() * Body::kWidth;
  const auto end = static_cast<Index>(words[kColumns]);
  if (first < end) Body::run(words, first, lesser_of<Index>(Body::kWidth, end - first), nullptr);
}

// Over the `count` threads that lie `step` apart, of which this is number `place`. The first gets the sum.
template <class Real>
MESHWRIGHT_ANYWHERE Real sum_in_block(Real value, unsigned place, unsigned count, unsigned step) {
  __shared__ Real values[kBlockThreads];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned half = count / 2; half > 0; half /= 2) {
    if (place < 2 * half) values[thread] = value;
    __syncthreads();
    if (place < half) value += values[thread + half * step];
    __syncthreads();
  }
  return value;
}

// The last words are the sums' strides, their number of elements, and where each sum goes. Each row of blocks writes
// its own terms of them, in an order that is always the same.
template <class Body>
MESHWRIGHT_ANYWHERE void write_sum(const int64_t* words, int sum, typename Body::Index position,
                                   typename Body::Real value) {
  const int64_t* homes = words + Body::kWords - Body::kSums;
  const auto offset = Place<typename Body::Index, Body::kDims>(words, position).offset(homes - 1 - Body::kDims);
  reinterpret_cast<typename Body::Real*>(homes[sum])[blockIdx.y * homes[-1] + offset] = value;
}

template <class Body>
MESHWRIGHT_ANYWHERE void sum_columns(const int64_t* words) {
  using Index = typename Body::Index;
  const auto rows = static_cast<Index>(words[kRows]);
  const auto columns = static_cast<Index>(words[kColumns]);
  const Index column = (static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x) * Body::kWidth;
  typename Body::Real sums[Body::kSums][Body::kWidth] = {};
#pragma unroll 2
  for (Index row = blockIdx.y * blockDim.y + threadIdx.y; row < rows && column < columns;
       row += gridDim.y * blockDim.y) {
    Body::run(words, row * columns + column, Body::kWidth, sums);
  }
#pragma unroll
  for (int sum = 0; sum < Body::kSums; ++sum) {
#pragma unroll
    for (int lane = 0; lane < Body::kWidth; ++lane) {
      const auto value = sum_in_block(sums[sum][lane], threadIdx.y, blockDim.y, blockDim.x);
      if (threadIdx.y == 0 && column < columns) write_sum<Body>(words, sum, column + lane, value);
    }
  }
}

template <class Body>
MESHWRIGHT_ANYWHERE void sum_rows(const int64_t* words) {
  using Index = typename Body::Index;
  const auto rows = static_cast<Index>(words[kRows]);
  const auto columns = static_cast<Index>(words[kColumns]);
  const Index row = static_cast<Index>(blockIdx.x) * blockDim.y + threadIdx.y;
  const Index step = static_cast<Index>(gridDim.y) * blockDim.x * Body::kWidth;
  typename Body::Real sums[Body::kSums][Body::kWidth] = {};
#pragma unroll 4
  for (Index column = (blockIdx.y * blockDim.x + threadIdx.x) * Body::kWidth; column < columns && row < rows;
       column += step) {
    Body::run(words, row * columns + column, Body::kWidth, sums);
  }
#pragma unroll
  for (int sum = 0; sum < Body::kSums; ++sum) {
    for (int lane = 1; lane < Body::kWidth; ++lane) sums[sum][0] += sums[sum][lane];
    const auto value = sum_in_block(sums[sum][0], threadIdx.x, blockDim.x, 1);
    if (threadIdx.x == 0 && row < rows) write_sum<Body>(words, sum, row * columns, value);
  }
}
