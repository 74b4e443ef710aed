#include "kernels/common/pool.h"

#include <algorithm>
#include <utility>

namespace meshwright {
namespace {

// So little is not worth sliding many times as much for.
constexpr size_t kMostWaste = size_t{8} << 20;
constexpr size_t kMovedPerGainedByte = 64;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

Pool::Pool(std::unique_ptr<Backing> backing)
    : backing_(std::move(backing)), base_(backing_->range().data()), capacity_(backing_->range().size()) {}

void* Pool::allocate(size_t bytes) {
  const size_t size = round_up(std::max<size_t>(bytes, 1), kAlignment);
  const std::lock_guard lock(mutex_);
  if (usage_.live + size > limit_) {
    throw OutOfMemory(concat("out of memory: ", size >> 10, " KiB more are needed, with ", usage_.live >> 10,
                             " KiB in use and a memory.limit of ", limit_ >> 10, " KiB"),
                      usage_.live + size);
  }
  if (gaps_by_size_.empty() || gaps_by_size_.rbegin()->first < size) grow(size);
  const auto [room, offset] = *gaps_by_size_.lower_bound({size, 0});
  remove_gap(offset, room);
  if (room > size) add_gap(offset + size, room - size);
  blocks_[offset] = size;
  usage_.live += size;
  usage_.peak = std::max(usage_.peak, usage_.live);
  return base_ + offset;
}

void Pool::release(void* block) {
  if (block == nullptr) return;
  const std::lock_guard lock(mutex_);
  const auto entry = blocks_.extract(static_cast<std::byte*>(block) - base_);
  usage_.live -= entry.mapped();
  add_gap(entry.key(), entry.mapped());
}

void Pool::set_limit(size_t bytes) {
  const std::lock_guard lock(mutex_);
  limit_ = bytes;
}

void Pool::split(void* block, std::span<const Run> parts) {
  const std::lock_guard lock(mutex_);
  const auto whole = blocks_.extract(static_cast<std::byte*>(block) - base_);
  const size_t end = whole.key() + whole.mapped();
  for (const Run& part : parts) blocks_[whole.key() + part.start] = round_up(part.length, kAlignment);
  for (size_t offset = whole.key(); offset < end;) {
    const auto next = blocks_.lower_bound(offset);
    const size_t gap = (next == blocks_.end() ? end : std::min(next->first, end)) - offset;
    if (gap > 0) add_gap(offset, gap);
    usage_.live -= gap;
    offset += gap > 0 ? gap : next->second;
  }
}

void Pool::close_gaps(void* block, int64_t count, int64_t bytes, int64_t pitch) {
  auto* start = static_cast<std::byte*>(block);
  for (int64_t run = 1; run < count; ++run) backing_->move_down(start + run * bytes, start + run * pitch, bytes);
  const Run kept{0, count * bytes};
  split(block, {&kept, 1});
}

void Pool::make_room(size_t bytes, const FindOwner& find_owner, const std::function<void(const void*)>& before_move) {
  const std::lock_guard lock(mutex_);
  if (gaps_by_size_.empty() || gaps_by_size_.rbegin()->first >= bytes) return;
  // From the end down, until the gaps that have been passed are enough.
  size_t first = usage_.reserved;
  size_t room = end_gap();
  size_t moved = 0;
  for (auto block = blocks_.rbegin(); block != blocks_.rend() && room < bytes; ++block) {
    moved += block->second;
    const size_t least_gain = std::max<size_t>(std::min(moved / kMovedPerGainedByte, kMostWaste), 1);
    if (usage_.reserved - usage_.live - room < least_gain || !find_owner(base_ + block->first)) break;
    const auto below = std::next(block);
    const size_t start = below == blocks_.rend() ? 0 : below->first + below->second;
    const size_t gained = usage_.reserved - start - moved - room;
    if (gained < least_gain) continue;
    first = start;
    room += gained;
  }
  if (first == usage_.reserved) return;

  for (auto gap = gaps_.lower_bound(first); gap != gaps_.end(); gap = gaps_.lower_bound(first)) {
    remove_gap(gap->first, gap->second);
  }
  for (auto block = blocks_.lower_bound(first); block != blocks_.end();) {
    auto entry = blocks_.extract(block++);
    if (before_move) before_move(base_ + entry.key());
    backing_->move_down(base_ + first, base_ + entry.key(), entry.mapped());
    find_owner(base_ + entry.key())(base_ + first);
    entry.key() = std::exchange(first, first + entry.mapped());
    blocks_.insert(std::move(entry));
  }
  add_gap(first, usage_.reserved - first);
}

Pool::Usage Pool::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

void Pool::set_peak(size_t bytes) {
  const std::lock_guard lock(mutex_);
  usage_.peak = std::max(bytes, usage_.live);
}

void Pool::trim() {
  const std::lock_guard lock(mutex_);
  if (end_gap() == 0) return;
  const auto [start, size] = *gaps_.rbegin();
  remove_gap(start, size);
  const size_t end = round_up(start, backing_->unit());
  if (end > start) add_gap(start, end - start);
  backing_->decommit(end, usage_.reserved - end);
  usage_.reserved = end;
}

size_t Pool::end_gap() const {
  const bool ends_in_gap = !gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == usage_.reserved;
  return ends_in_gap ? gaps_.rbegin()->second : 0;
}

void Pool::grow(size_t bytes) {
  const size_t extra = round_up(bytes - end_gap(), backing_->unit());
  if (extra > capacity_ - usage_.reserved || !backing_->commit(usage_.reserved, extra)) {
    throw OutOfMemory(
        concat("out of memory: a tensor needs ", bytes >> 20, " MiB, with ", usage_.live >> 20, " MiB in use"),
        usage_.live + bytes);
  }
  add_gap(usage_.reserved, extra);
  usage_.reserved += extra;
}

void Pool::add_gap(size_t offset, size_t size) {
  if (const auto next = gaps_.find(offset + size); next != gaps_.end()) {
    size += next->second;
    remove_gap(next->first, next->second);
  }
  if (auto before = gaps_.lower_bound(offset); before != gaps_.begin()) {
    const auto [start, length] = *--before;
    if (start + length == offset) {
      remove_gap(start, length);
      offset = start;
      size += length;
    }
  }
  gaps_[offset] = size;
  gaps_by_size_.emplace(size, offset);
}

void Pool::remove_gap(size_t offset, size_t size) {
  gaps_.erase(offset);
  gaps_by_size_.erase({size, offset});
}

}  // namespace meshwright
