#pragma once

#include "kernels/cuda/common.cuh"

// A launch's first word is the address of a number that an id out of range sets to its member's, counted from 1. The
// members' words follow, and each row of the grid has one member.
template <class Member>
MESHWRIGHT_ANYWHERE Member member_in(const int64_t* words) {
  return reinterpret_cast<const Member*>(words + 1)[blockIdx.y];
}

// Ids lie below `end`, which is past the table's rows if there may be gaps.
struct Ids {
  int64_t address, bytes, count, end;

  MESHWRIGHT_ANYWHERE int64_t at(int64_t index, const int64_t* words) const {
    const int64_t id =
        bytes == 4 ? reinterpret_cast<const int*>(address)[index] : reinterpret_cast<const int64_t*>(address)[index];
    if (id >= 0 && id < end) return id;
    *reinterpret_cast<int64_t*>(words[0]) = blockIdx.y + 1;
    return 0;
  }
};

// A rank holds `held` of the table's rows, from `first` on. `listed` has a row for each id. A row has so many `units`,
// each for a thread. `detail` is the bytes of a unit to look up, or the factor of the rows to add.
struct Access {
  Ids ids;
  int64_t table, first, held, listed, units, detail;
};

// Calls `visit` with the thread's unit among the listed rows, and with the table's or null.
template <class Unit, class Visit>
MESHWRIGHT_ANYWHERE void visit_unit(const Access& own, const int64_t* words, Visit visit) {
  const auto position = thread_number<int64_t>();
  if (position >= own.ids.count * own.units) return;
  const int64_t index = position / own.units;
  const int64_t row = own.ids.at(index, words) - own.first;
  Unit* const table = reinterpret_cast<Unit*>(own.table);
  visit(reinterpret_cast<Unit*>(own.listed)[position],
        row >= 0 && row < own.held ? table + row * own.units + (position - index * own.units) : nullptr);
}

template <int kBytes>
MESHWRIGHT_ANYWHERE void look_up_unit(const Access& own, const int64_t* words) {
  using Unit = Vector<char, kBytes>;
  visit_unit<Unit>(own, words, [](Unit& result, const Unit* found) { result = found != nullptr ? *found : Unit{}; });
}

MESHWRIGHT_ANYWHERE void look_up(const int64_t* words) {
  const auto own = member_in<Access>(words);
  if (own.detail == 16) return look_up_unit<16>(own, words);
  if (own.detail >= 4) return look_up_unit<4>(own, words);
  look_up_unit<1>(own, words);
}

template <class Real>
MESHWRIGHT_ANYWHERE void add_to_rows(const int64_t* words) {
  const auto own = member_in<Access>(words);
  const auto factor = static_cast<Real>(*reinterpret_cast<const double*>(&own.detail));
  visit_unit<Real>(own, words, [=](const Real& term, Real* sum) {
    if (sum != nullptr) atomicAdd(sum, factor * term);
  });
}

// All members' ids are sorted at once. A member's keys are its ids plus `base`, which keeps them together, so the
// addresses are those of its own stretch, whose positions in `order` count from `start`. `runs` counts the changes of
// key.
struct Sorting {
  Ids ids;
  int64_t base, start, keys, order, runs, ascending, length, places;
};

MESHWRIGHT_ANYWHERE void make_keys(const int64_t* words) {
  const auto own = member_in<Sorting>(words);
  const auto index = thread_number<int64_t>();
  if (index < own.ids.count) reinterpret_cast<int64_t*>(own.keys)[index] = own.base + own.ids.at(index, words);
}

MESHWRIGHT_ANYWHERE void list_distinct(const int64_t* words) {
  const auto own = member_in<Sorting>(words);
  const auto index = thread_number<int64_t>();
  if (index >= own.ids.count) return;
  const auto* keys = reinterpret_cast<const int64_t*>(own.keys);
  const auto* runs = reinterpret_cast<const int64_t*>(own.runs);
  auto* ascending = reinterpret_cast<int64_t*>(own.ascending);
  const int64_t gap = own.ids.end - 1;
  const int64_t last = own.ids.count - 1;
  const int64_t found = runs[last] - runs[0] + (keys[last] - own.base != gap);
  const int64_t id = keys[index] - own.base;
  const int64_t place = id == gap ? own.length : runs[index] - runs[0];
  reinterpret_cast<int64_t*>(own.places)[reinterpret_cast<const int64_t*>(own.order)[index] - own.start] = place;
  if (id != gap && (index == 0 || keys[index - 1] != keys[index])) ascending[place] = id;
  if (index >= found && index < own.length) ascending[index] = gap;
}
