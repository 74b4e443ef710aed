#include "worker/offload/row_cache.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/index_select.h>

#include <algorithm>

namespace meshwright {
namespace {

constexpr size_t kRowsAhead = 16;
constexpr int64_t kRowsAtOnce = 1 << 10;

}  // namespace

RowCache::RowCache(const Tiers& tiers, std::byte* table, LazyRows* lazy, at::Tensor memory)
    : tiers_(tiers),
      table_(table),
      lazy_(lazy),
      memory_(std::move(memory)),
      row_bytes_(memory_.size(1) * memory_.element_size()),
      ways_((memory_.size(0) - 2) / kWays * kWays) {
  memory_.narrow(0, std::ssize(ways_), 2).zero_();
}

std::vector<Tiers::Row> RowCache::ends_of(const Moves& moves, const at::Tensor& host) const {
  std::vector<Tiers::Row> ends;
  auto* const start = static_cast<std::byte*>(host.data_ptr());
  for (int64_t index = 0; index < std::ssize(moves.rows); ++index) {
    const int64_t row = moves.rows[index];
    ends.emplace_back(lazy_ == nullptr ? table_ + row * row_bytes_ : lazy_->place(row),
                      start + (memory_.is_cpu() ? moves.places[index] : index) * row_bytes_);
  }
  return ends;
}

at::Tensor RowCache::on_device(std::vector<int64_t>& places) const {
  return at::from_blob(places.data(), {std::ssize(places)}, at::kLong).to(memory_.device(), at::kLong, false, true);
}

// Leaves the others in `moves`.
void RowCache::make_unstored(Moves& moves) {
  std::vector<std::pair<int64_t, int64_t>> unstored;
  Moves stored;
  for (size_t index = 0; index < moves.rows.size(); ++index) {
    if (lazy_->find(moves.rows[index]) == nullptr) {
      unstored.emplace_back(moves.rows[index], moves.places[index]);
    } else {
      stored.rows.push_back(moves.rows[index]), stored.places.push_back(moves.places[index]);
    }
  }
  moves = std::move(stored);
  std::ranges::sort(unstored);
  Moves some;
  for (const int64_t most = lazy_->recipe->rows_at_once(); const auto& [row, place] : unstored) {
    some.rows.push_back(row), some.places.push_back(place);
    if (std::ssize(some.rows) < most && row != unstored.back().first) continue;
    memory_.index_copy_(0, on_device(some.places), lazy_->recipe->make(some.rows));
    some = {};
  }
}

// A GPU's rows pass through host memory.
void RowCache::read(Moves& moves) {
  if (lazy_ != nullptr) make_unstored(moves);
  if (moves.rows.empty()) return;
  const bool is_near = memory_.is_cpu();
  const at::Tensor host = is_near ? memory_ : at::empty({std::ssize(moves.rows), memory_.size(1)}, memory_.dtype());
  tiers_.read_rows(ends_of(moves, host), row_bytes_);
  if (!is_near) memory_.index_copy_(0, on_device(moves.places), host.to(memory_.device()));
}

void RowCache::write(Moves& moves) {
  if (moves.rows.empty()) return;
  const at::Tensor host = memory_.is_cpu() ? memory_ : memory_.index_select(0, on_device(moves.places)).cpu();
  tiers_.write_rows(ends_of(moves, host), row_bytes_);
}

// Neighbours, as the most frequent ids often are, fall into different sets, and so do multiples of any stride.
std::span<RowCache::Way> RowCache::set_of(int64_t row) {
  const uint64_t mixed = static_cast<uint64_t>(row) * 0x9e3779b97f4a7c15 >> 32;
  return std::span(ways_).subspan((mixed * (ways_.size() / kWays) >> 32) * kWays, kWays);
}

std::vector<const std::byte*> RowCache::find_missing(std::span<const int64_t> rows) {
  std::vector<const std::byte*> missing;
  for (const int64_t row : rows) {
    if (row < 0 || std::ranges::count(set_of(row), row, &Way::row) > 0) continue;
    const std::byte* address = lazy_ == nullptr ? table_ + row * row_bytes_ : lazy_->find(row);
    if (address != nullptr && !tiers_.is_in_host_memory(address)) missing.push_back(address);
  }
  return missing;
}

at::Tensor RowCache::admit(std::span<const int64_t> rows, bool changes) {
  ++now_;
  std::vector<int64_t> places;
  Moves in;
  Moves out;
  for (const int64_t row : rows) {
    if (places.size() + kRowsAhead < rows.size()) {
      const std::span<Way> later = set_of(rows[places.size() + kRowsAhead]);
      __builtin_prefetch(&later.front()), __builtin_prefetch(&later.back());
    }
    if (row < 0) {
      places.push_back(std::ssize(ways_) + (changes ? 1 : 0));
      continue;
    }
    const std::span<Way> set = set_of(row);
    auto way = std::ranges::find(set, row, &Way::row);
    const bool misses = way == set.end();
    if (misses) way = std::ranges::min_element(set, {}, [](const Way& each) -> uint64_t { return each.used; });
    if (misses && way->used == now_) break;
    const int64_t place = places.emplace_back(&*way - ways_.data());
    if (misses && way->changed != 0) out.rows.push_back(way->row), out.places.push_back(place);
    if (misses) in.rows.push_back(row), in.places.push_back(place);
    *way = {row, now_, changes || (!misses && way->changed != 0)};
  }
  misses_ += std::ssize(in.rows);
  write(out);
  read(in);
  return on_device(places);
}

int64_t RowCache::take(std::span<const int64_t> rows, const at::Tensor& result) {
  misses_ = 0;
  for (int64_t done = 0; done < std::ssize(rows);) {
    const at::Tensor places = admit(rows.subspan(done), false);
    at::Tensor part = result.narrow(0, std::exchange(done, done + places.numel()), places.numel());
    at::index_select_out(part, memory_, 0, places);
  }
  return misses_;
}

void RowCache::add(std::span<const int64_t> rows, const at::Tensor& terms) {
  for (int64_t done = 0; done < std::ssize(rows);) {
    const at::Tensor places = admit(rows.subspan(done), true);
    memory_.index_add_(0, places, terms.narrow(0, std::exchange(done, done + places.numel()), places.numel()));
  }
}

// A few at a time, as a GPU may have no room for a copy of more.
void RowCache::write_back() {
  Moves out;
  for (int64_t place = 0; place < std::ssize(ways_); ++place) {
    Way& way = ways_[place];
    if (way.changed == 0) continue;
    way.changed = 0;
    out.rows.push_back(way.row), out.places.push_back(place);
    if (std::ssize(out.rows) == kRowsAtOnce) write(out), out = {};
  }
  write(out);
}

}  // namespace meshwright
