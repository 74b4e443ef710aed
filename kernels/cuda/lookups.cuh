#pragma once

#include "kernels/cuda/common.cuh"

// One table's words. A rank holds `held` of its `rows`, from `first` on.
struct Lookup {
  int64_t table, ids, result, id_bytes, count, row_bytes, grain, first, held, rows;
};

// A thread moves one grain of one row. A row that another rank holds is zeros.
template <int kGrain>
MESHWRIGHT_ANYWHERE void look_up_grain(const Lookup& own, bool* in_range) {
  using Grain = Vector<char, kGrain>;
  const int64_t grains = own.row_bytes / kGrain;
  const auto position = thread_number<int64_t>();
  if (position >= own.count * grains) return;
  const int64_t index = position / grains;
  const int64_t id = own.id_bytes == 4 ? reinterpret_cast<const int*>(own.ids)[index]
                                       : reinterpret_cast<const int64_t*>(own.ids)[index];
  if (id < 0 || id >= own.rows) *in_range = false;
  const int64_t row = id - own.first;
  const Grain* table = reinterpret_cast<const Grain*>(own.table);
  reinterpret_cast<Grain*>(own.result)[position] =
      row >= 0 && row < own.held ? table[row * grains + position - index * grains] : Grain{};
}

// The first word is a flag that an id out of range clears. Each row of the grid has one of the tables that follow.
MESHWRIGHT_ANYWHERE void look_up(const int64_t* words) {
  const Lookup own = reinterpret_cast<const Lookup*>(words + 1)[blockIdx.y];
  bool* in_range = reinterpret_cast<bool*>(words[0]);
  if (own.grain == 16) return look_up_grain<16>(own, in_range);
  if (own.grain >= 4) return look_up_grain<4>(own, in_range);
  look_up_grain<1>(own, in_range);
}
