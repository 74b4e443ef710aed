// A block of b is packed into panels that stay in the second-level cache, and all of a's rows pass over it, six at a
// time. Meanwhile the tiles fetch the next rows, and towards the end the next block.
#include "kernels/cpu/contraction.h"

#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <utility>

#include "kernels/cpu/tiles.h"

namespace meshwright {
namespace {

constexpr int64_t kMostSteps = 512;
constexpr int64_t kMostCopiedSteps = 288;
constexpr int64_t kFewRows = 256;
constexpr int64_t kFewColumns = 128;
constexpr int64_t kMostColumns = 1024;
// So many rows of a are listed, fetched and perhaps copied together. Side by side, they fill whole cache lines.
constexpr int64_t kBandRows = 8 * kTileRows;
constexpr int64_t kMostFetches = 1 << 14;
constexpr int64_t kMostFetchesInTile = kMostSteps / steps_per_fetch(kWidestTile);
constexpr int64_t kMultiplicationsPerThread = 1 << 20;
constexpr size_t kOwnBytes = size_t{2} << 20;  // One huge page.

int64_t parts(int64_t count, int64_t each) { return (count + each - 1) / each; }

// The length of equal parts, each a multiple of `unit`, and as few as `longest` allows.
int64_t even_length(int64_t count, int64_t longest, int64_t unit) {
  return parts(parts(count, parts(count, std::max(longest / unit, int64_t{1}) * unit)), unit) * unit;
}

template <size_t kMost>
struct Offsets {
  void list(const Index& index, int64_t from, int64_t most, int64_t end) {
    start = from;
    count = std::min(most, end - from);
    index.list_offsets(start, count, first.data(), second.data());
  }

  int64_t start;
  int64_t count;
  std::array<int64_t, kMost> first;
  std::array<int64_t, kMost> second;
};

// Some of a list of offsets: about one in each cache line.
struct Thinned {
  void take(std::span<const int64_t> all) {
    given = std::ssize(all);
    count = 0;
    for (const int64_t offset : all) {
      if (count == 0 || std::abs(offset - offsets[count - 1]) >= kLine) offsets[count++] = offset;
    }
  }

  int64_t given;
  int64_t count;
  std::array<int64_t, kMostColumns> offsets;
};

// The cache lines that the tiles are to fetch.
class Fetches {
 public:
  void clear() { taken_ = count_ = 0; }
  int64_t left() const { return count_ - taken_; }

  // Those of a block, unless it is so scattered that most would be named again and again.
  void list(const float* base, const Thinned& one, const Thinned& other) {
    const bool along_one = one.count * other.given < other.count * one.given;
    const Thinned& down = along_one ? other : one;
    const Thinned& across = along_one ? one : other;
    clear();
    if (one.count * other.count > std::min(kMostFetches, one.given * other.given / 4)) return;
    const float** next = lines_.data();
    const int64_t count = across.count;
    const int64_t* columns = across.offsets.data();
    for (const int64_t row : std::span(down.offsets).first(down.count)) {
      const float* start = base + row;
#pragma omp simd
      for (int64_t at = 0; at < count; ++at) next[at] = start + columns[at];
      next += count;
    }
    count_ = next - lines_.data();
    std::fill_n(next, kMostFetchesInTile, base);
  }

  const float* const* take(int64_t count) { return &lines_[std::exchange(taken_, taken_ + count)]; }

 private:
  std::array<const float*, kMostFetches + kMostFetchesInTile> lines_;
  int64_t count_;
  int64_t taken_;
};

struct Range {
  int64_t begin;
  int64_t end;
};

// One thread's part of the work, and its memory.
class Contractor {
 public:
  // On a huge page the panels spread evenly over the cache's sets.
  static Contractor& of_this_thread() {
    static_assert(sizeof(Contractor) <= kOwnBytes);
    thread_local const std::unique_ptr<Contractor, void (*)(void*)> own(
        [] {
          void* memory = std::aligned_alloc(kOwnBytes, kOwnBytes);
          if (memory == nullptr) throw std::bad_alloc();
          madvise(memory, kOwnBytes, MADV_HUGEPAGE);
          return new (memory) Contractor();
        }(),
        std::free);
    return *own;
  }

  void run(const Contraction& work, const TileKernels& kernels, Range rows, Range columns) {
    if (rows.begin >= rows.end || columns.begin >= columns.end) return;
    work_ = &work;
    kernels_ = &kernels;
    // Rows that lie side by side use a cache line for each step. Few columns do not repay a copy, unless those lines
    // would crowd into a few sets.
    const bool spread = work.depth.stride(0) % (2 * kLine) == kLine && columns.end - columns.begin <= kFewColumns;
    copies_a_ = std::abs(work.depth.stride(0)) > 1 && work.rows.stride(0) == 1 && !spread;
    const int64_t depth = work.depth.extent();
    const int64_t steps = even_length(std::max<int64_t>(depth, 1),
                                      std::min(kernels.most_steps, copies_a_ ? kMostCopiedSteps : kMostSteps), kLine);
    // With few rows, the next block has to be fetched all the while, and needs room.
    const int64_t room = kernels.panel_floats / (rows.end - rows.begin < kFewRows ? 2 : 1);
    const int64_t width = even_length(columns.end - columns.begin, std::min(room / steps, kMostColumns), kernels.width);
    auto list = [&](Block& block, int64_t column, int64_t step) {
      block.columns.list(work.columns, column, width, columns.end);
      block.steps.list(work.depth, step, steps, depth);
    };
    Block* block = blocks_.data();
    Block* next = block + 1;
    list(*block, columns.begin, 0);
    for (bool more = true; more; std::swap(block, next)) {
      const bool deeper = block->steps.start + steps < depth;
      more = deeper || block->columns.start + width < columns.end;
      next_block_.clear();
      if (more) {
        list(*next, block->columns.start + (deeper ? 0 : width), deeper ? block->steps.start + steps : 0);
        thinned_.take(next->columns_of_b());
        thinned_steps_.take(next->steps_of_b());
        next_block_.list(work.b, thinned_, thinned_steps_);
      }
      multiply(*block, rows);
    }
  }

 private:
  struct Block {
    Offsets<kMostColumns> columns;
    Offsets<kMostSteps> steps;

    std::span<const int64_t> columns_of_b() const { return std::span(columns.first).first(columns.count); }
    std::span<const int64_t> steps_of_a() const { return std::span(steps.first).first(steps.count); }
    std::span<const int64_t> steps_of_b() const { return std::span(steps.second).first(steps.count); }
  };
  using Band = Offsets<kBandRows>;

  Contractor() {  // NOLINT(cppcoreguidelines-pro-type-member-init)
    idle_.fill(panels_.data());
    for (int64_t step = 0; step < kMostSteps; ++step) copy_offsets_[step] = step * kTileRows;
  }

  void multiply(const Block& block, Range rows) {
    const int64_t width = kernels_->width;
    kernels_->pack(work_->b, block.columns_of_b(), block.steps_of_b(), panels_.data());
    for (int64_t column = 0; column < block.columns.count; column += width) {
      const int64_t count = std::min(width, block.columns.count - column);
      is_direct_[column / width] =
          count % kernels_->lanes == 0 && lie_side_by_side(&block.columns.second[column], count);
    }
    multiply_whole_ = kernels_->multiply.back()[width / kernels_->lanes - 1];
    if (copies_a_) {
      multiply_whole_ = kernels_->multiply_interleaved;
    } else if (block.steps.count > 0 && lie_side_by_side(block.steps.first.data(), block.steps.count)) {
      multiply_whole_ = kernels_->multiply_adjacent;
    }
    fetches_in_tile_ = block.steps.count / steps_per_fetch(width);
    const int64_t per_band = kBandRows / kTileRows * parts(block.columns.count, width) * fetches_in_tile_;
    thinned_steps_.take(block.steps_of_a());
    Band* band = bands_.data();
    Band* next = band + 1;
    band->list(work_->rows, rows.begin, kBandRows, rows.end);
    for (; band->count > 0; std::swap(band, next)) {
      next->list(work_->rows, band->start + band->count, kBandRows, rows.end);
      thinned_.take(std::span(next->first).first(next->count));
      next_band_.list(work_->a, thinned_, thinned_steps_);
      fetches_block_ = (rows.end - next->start) / kBandRows * (per_band - next_band_.left()) < next_block_.left();
      if (copies_a_) copy(block, *band);
      for (int64_t row = 0; row < band->count; row += kTileRows) multiply(block, *band, row);
    }
  }

  void copy(const Block& block, const Band& band) {
    const int64_t whole = lie_side_by_side(band.first.data(), band.count) ? band.count / kTileRows * kTileRows : 0;
    const int64_t steps = block.steps.count;
    const float* a = work_->a;
    const int64_t corner = band.first[0];
    for (int64_t step = 0; whole > 0 && step < steps; ++step) {
      const float* from = a + block.steps.first[step] + corner;
      float* to = &copy_[step * kTileRows];
#pragma GCC unroll 8
      for (int64_t row = 0; row < kBandRows; row += kTileRows) {
        if (row < whole) std::memcpy(to + row * steps, from + row, kTileRows * sizeof(float));
      }
    }
    for (int64_t row = whole; row < band.count; ++row) {
      const float* from = a + band.first[row];
      float* to = &copy_[row / kTileRows * kTileRows * steps + row % kTileRows];
      for (int64_t step = 0; step < steps; ++step) to[step * kTileRows] = from[block.steps.first[step]];
    }
  }

  const float* const* take_fetches() {
    if (next_band_.left() > 0) return next_band_.take(fetches_in_tile_);
    if (fetches_block_ && next_block_.left() > 0) return next_block_.take(fetches_in_tile_);
    return idle_.data();
  }

  void multiply(const Block& block, const Band& band, int64_t top) {
    const int64_t rows = std::min<int64_t>(kTileRows, band.count - top);
    const int64_t steps = block.steps.count;
    const int64_t width = kernels_->width;
    const int64_t lanes = kernels_->lanes;
    const bool adds = work_->accumulates || block.steps.start > 0;
    const float* bias = adds || work_->bias == nullptr ? nullptr : work_->bias + block.columns.start;
    Tile tile{.a_offsets = copies_a_ ? copy_offsets_.data() : block.steps.first.data(), .steps = steps};
    std::array<float*, kTileRows> c_rows{};
#pragma GCC unroll 6
    for (int64_t row = 0; row < kTileRows; ++row) {
      const int64_t own = top + std::min(row, rows - 1);
      tile.a[row] = copies_a_ ? &copy_[top * steps + row] : work_->a + band.first[own];
      c_rows[row] = work_->c + band.second[own];
    }
    for (int64_t column = 0, panel = 0; column < block.columns.count; column += width, ++panel) {
      const int64_t count = std::min(width, block.columns.count - column);
      const int64_t* places = &block.columns.second[column];
      const bool direct = is_direct_[panel];
      const int64_t left = places[0];
#pragma GCC unroll 6
      for (int64_t row = 0; row < kTileRows; ++row) tile.c[row] = direct ? c_rows[row] + left : &detour_[row * width];
      tile.panel = &panels_[column * steps];
      tile.bias = direct && bias != nullptr ? bias + column : nullptr;
      tile.accumulates = direct && adds;
      tile.fetches = take_fetches();
      const int64_t last_vector = (count - 1) >> std::countr_zero(static_cast<uint64_t>(lanes));
      (rows == kTileRows && count == width ? multiply_whole_ : kernels_->multiply[rows - 1][last_vector])(tile);
      for (int64_t row = 0; !direct && row < rows; ++row) {
        float* c = c_rows[row];
        for (int64_t at = 0; at < count; ++at)
          c[places[at]] = tile.c[row][at] + (adds ? c[places[at]] : (bias == nullptr ? 0 : bias[column + at]));
      }
    }
  }

  std::array<float, 1 << 18> panels_;
  std::array<float, kBandRows * kMostCopiedSteps> copy_;
  std::array<float, size_t{kTileRows} * kWidestTile> detour_;  // For a tile that is cut short, or scattered.
  std::array<int64_t, kMostSteps> copy_offsets_;
  std::array<const float*, kMostFetchesInTile> idle_;
  std::array<bool, kMostColumns> is_direct_;  // By panel.
  std::array<Block, 2> blocks_;
  std::array<Band, 2> bands_;
  Thinned thinned_;
  Thinned thinned_steps_;
  Fetches next_band_;
  Fetches next_block_;
  const Contraction* work_;
  const TileKernels* kernels_;
  void (*multiply_whole_)(const Tile&);
  int64_t fetches_in_tile_;
  bool copies_a_;
  bool fetches_block_;
};

// Each thread packs its own columns and reads its own rows, so the squarest shares cost least.
int64_t column_shares(int64_t rows, int64_t columns, int64_t width, int64_t threads) {
  auto cost = [&](int64_t shares) {
    const int64_t down = parts(parts(rows, kTileRows), threads / shares) * kTileRows;
    const int64_t across = parts(parts(columns, width), shares) * width;
    return down * across + 2 * kLine * across + kLine * down;
  };
  int64_t best = 1;
  for (int64_t shares = 2; shares <= threads; ++shares) best = cost(shares) < cost(best) ? shares : best;
  return best;
}

Range share_of(int64_t count, int64_t unit, int64_t shares, int64_t which) {
  const int64_t each = parts(parts(count, unit), shares) * unit;
  return {which * each, std::min(count, (which + 1) * each)};
}

}  // namespace

void Index::nest(const Dimension& inner) {
  extent_ *= inner.extent;
  if (inner.extent <= 1) return;
  const std::array<int64_t, 2> spans = {inner.extent * inner.strides[0], inner.extent * inner.strides[1]};
  if (count_ > 0 && dimensions_[count_ - 1].strides == spans) {
    dimensions_[count_ - 1] = {dimensions_[count_ - 1].extent * inner.extent, inner.strides};
  } else {
    dimensions_.at(count_++) = inner;
  }
}

void Index::list_offsets(int64_t first, int64_t count, int64_t* in_first, int64_t* in_second) const {
  if (count == 0) return;
  const int last = std::max(count_ - 1, 0);
  const Dimension inner = dimensions_[last];
  std::array<int64_t, kMostDimensions> place{};
  std::array<int64_t, 2> offsets{};
  auto move = [&](int dim, int64_t steps) {
    place[dim] += steps;
    for (const int operand : {0, 1}) offsets[operand] += steps * dimensions_[dim].strides[operand];
  };
  for (int dim = last; dim > 0; --dim) {
    move(dim, first % dimensions_[dim].extent);
    first /= dimensions_[dim].extent;
  }
  move(0, first);
  for (int64_t done = 0; done < count;) {
    const int64_t length = std::min(count - done, inner.extent - place[last]);
    for (int64_t at = 0; at < length; ++at) {
      in_first[done + at] = offsets[0] + at * inner.strides[0];
      in_second[done + at] = offsets[1] + at * inner.strides[1];
    }
    done += length;
    move(last, length);
    for (int dim = last; dim > 0 && place[dim] == dimensions_[dim].extent; --dim) {
      move(dim, -place[dim]);
      move(dim - 1, 1);
    }
  }
}

Index Index::swapped() const {
  Index other = *this;
  for (Dimension& dimension : other.dimensions_) std::swap(dimension.strides[0], dimension.strides[1]);
  return other;
}

void contract(const Contraction& given, Lanes lanes) {
  const bool turns = given.columns.stride(1) != 1 && given.rows.stride(1) == 1 && given.bias == nullptr;
  const Contraction work = turns ? Contraction{given.columns, given.rows, given.depth.swapped(), given.b, given.a,
                                               given.c,       nullptr,    given.accumulates}
                                 : given;
  const TileKernels& kernels = tile_kernels(lanes);
  const int64_t rows = work.rows.extent();
  const int64_t columns = work.columns.extent();
  const bool shares = omp_in_parallel() == 0 && rows * columns * work.depth.extent() >= 2 * kMultiplicationsPerThread;
  if (!shares || omp_get_max_threads() == 1)
    return Contractor::of_this_thread().run(work, kernels, {0, rows}, {0, columns});
#pragma omp parallel
  {
    const int64_t across = column_shares(rows, columns, kernels.width, omp_get_num_threads());
    const int64_t down = omp_get_num_threads() / across;
    Contractor::of_this_thread().run(work, kernels, share_of(rows, kTileRows, down, omp_get_thread_num() / across),
                                     share_of(columns, kernels.width, across, omp_get_thread_num() % across));
  }
}

}  // namespace meshwright
