#pragma once

#include "kernels/cuda/common.cuh"

template <int kGrain, class Index>
MESHWRIGHT_ANYWHERE void move_grain(const int64_t* words) {
  const Index position = thread_number<Index>() * kGrain;
  if (position >= words[3]) return;
  using Grain = Vector<char, kGrain>;
  auto* scattered =
      reinterpret_cast<Grain*>(words[0] + locate(reinterpret_cast<const int64_t*>(words[2]), position).offset);
  auto* packed = reinterpret_cast<Grain*>(words[1] + position);
  if (words[5] != 0) {
    *packed = *scattered;
  } else {
    *scattered = *packed;
  }
}

// The words are the piece, the packed slice, its table, its bytes, the bytes for each thread, and whether to pack.
template <class Index>
MESHWRIGHT_ANYWHERE void move_slice(const int64_t* words) {
  if (words[4] == 16) return move_grain<16, Index>(words);
  if (words[4] == 8) return move_grain<8, Index>(words);
  if (words[4] == 4) return move_grain<4, Index>(words);
  if (words[4] == 2) return move_grain<2, Index>(words);
  move_grain<1, Index>(words);
}

// The words are the result, its length, the Reduction, the number of terms, and then the terms. With no terms, the
// next word is an element to fill with.
template <class Format>
MESHWRIGHT_ANYWHERE void combine(const int64_t* words) {
  using Stored = typename Format::Stored;
  const auto index = thread_number<int64_t>();
  if (index >= words[1]) return;
  Stored& result = reinterpret_cast<Stored*>(words[0])[index];
  if (words[3] == 0) {
    result = *reinterpret_cast<const Stored*>(words + 4);
    return;
  }
  auto term = [&](int number) { return Format::load(reinterpret_cast<const Stored*>(words[4 + number])[index]); };
  auto running = term(0);
  for (int number = 1; number < words[3]; ++number) {
    const auto next = term(number);
    running = words[2] == 0 ? running + next : (words[2] == 1 ? greater_of(running, next) : lesser_of(running, next));
  }
  result = Format::store(running);
}
