#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <span>

#include "base/error.h"
#include "ir/plan.h"
#include "kernels/common/backing.h"

namespace meshwright {

class OutOfMemory : public Error {
 public:
  OutOfMemory(const std::string& text, size_t bytes) : Error(text), wanted(bytes) {}
  size_t wanted;  // In all, with what was in use.
};

// A counted best-fit heap in one range of addresses, which grows and shrinks only when told. A step that repeats
// therefore finds its memory mapped already. Any thread may use it.
class Pool {
 public:
  static constexpr size_t kAlignment = Block::kAlignment;

  explicit Pool(std::unique_ptr<Backing> backing);

  // Throws OutOfMemory instead of letting the live bytes pass the limit.
  void* allocate(size_t bytes);
  void release(void* block);
  bool contains(const void* address) const { return address >= base_ && address < base_ + capacity_; }
  void set_limit(size_t bytes);

  // Makes blocks of these disjoint and aligned parts of `block`, and releases the rest of it.
  void split(void* block, std::span<const Run> parts);
  // Keeps `count` runs of `bytes`, which begin `pitch` apart, side by side at the start, and releases the rest.
  void close_gaps(void* block, int64_t count, int64_t bytes, int64_t pitch);

  // Gives the function that is to be told a block's new address, or none if the block cannot move.
  using FindOwner = std::function<std::function<void(void*)>(const void* block)>;
  // Slides as few blocks as it can towards the start, so that a block of `bytes` makes the pool grow as little as
  // possible. No other thread may be using a block once `before_move` has returned for it.
  void make_room(size_t bytes, const FindOwner& find_owner, const std::function<void(const void*)>& before_move = {});

  struct Usage {
    size_t live = 0;
    size_t peak = 0;
    size_t reserved = 0;  // Taken from the system.
  };
  Usage usage() const;
  std::span<std::byte> reserved() const { return {base_, usage().reserved}; }
  // Or to the live bytes, if they are more.
  void set_peak(size_t bytes);
  // Gives the unused end back to the system.
  void trim();

 private:
  size_t end_gap() const;
  void grow(size_t bytes);
  void add_gap(size_t offset, size_t size);
  void remove_gap(size_t offset, size_t size);

  std::unique_ptr<Backing> backing_;
  std::byte* base_;
  size_t capacity_;
  size_t limit_ = SIZE_MAX;
  mutable std::mutex mutex_;
  Usage usage_;
  std::map<size_t, size_t> blocks_;                   // Sizes by offset.
  std::map<size_t, size_t> gaps_;                     // Sizes by offset. No two touch.
  std::set<std::pair<size_t, size_t>> gaps_by_size_;  // Size, then offset.
};

}  // namespace meshwright
