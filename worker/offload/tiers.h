#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>

#include "base/descriptor.h"
#include "kernels/common/pool.h"
#include "worker/offload/in_place.h"

namespace meshwright {

// The memory below a device's: pinned host memory, if the device has memory of its own, and then a file. The file has
// no name, so no other process can open it and it goes when this one ends. Any thread may read and write.
//
// Each block has an address, also in the file. But the pages that are touched there count as resident.
class Tiers {
 public:
  // No copy to or from a device may cross a multiple of it, as each such stretch is pinned by itself.
  static constexpr size_t kPinnedAtOnce = size_t{32} << 20;
  // Whether single rows of what is written may be changed later.
  enum class Use : uint8_t { kByRows, kWhole };
  using Pin = std::function<void(std::span<std::byte>)>;

  Tiers(std::filesystem::path folder, int64_t host_bytes, Pin pin);

  // Throws if the disk is full, and says how much it lacks.
  std::byte* allocate(size_t bytes);
  // Any thread may call it. `bytes` are those that have room.
  void release(void* block, size_t bytes);
  bool has_host_memory_for(size_t bytes) const { return host_ && host_->usage().live + bytes <= host_limit_; }
  // Only addresses in the file, until the block is given its room.
  std::byte* reserve(size_t bytes) { return static_cast<std::byte*>(disk_->allocate(bytes)); }
  void give_room(std::byte* block, size_t bytes);
  // Likewise, and what is read there comes from the source.
  std::byte* borrow(std::shared_ptr<const InPlace> source);
  bool is_borrowed(const void* block) const { return find_source(block).source != nullptr; }
  // Says whether it was borrowed.
  bool stop_borrowing(const void* block);
  bool holds(const void* address) const { return is_in_host_memory(address) || (disk_ && disk_->contains(address)); }
  bool is_in_host_memory(const void* address) const { return host_ && host_->contains(address); }
  // How much of the host memory from there on is pinned in one piece.
  size_t pinned_from(const std::byte* address) const;

  void read(const std::byte* from, std::span<std::byte> into) const;
  void write(std::byte* to, std::span<const std::byte> bytes, Use use = Use::kByRows) const;
  // Scattered rows of one table, each with its place in host memory. The disk gets all its requests at once.
  using Row = std::pair<std::byte*, std::byte*>;
  void read_rows(std::span<const Row> rows, size_t bytes) const;
  void write_rows(std::span<const Row> rows, size_t bytes) const;
  // Sets the disk to work on them, and does not wait.
  void expect_rows(std::span<const std::byte* const> rows, size_t bytes) const;
  bool is_cold() const { return cold_batches_ > 0; }
  // The file's pages no longer count as resident, and keep their contents.
  void drop_pages() const;

  // The most so far.
  int64_t host_bytes() const { return host_ ? static_cast<int64_t>(host_->usage().peak) : 0; }
  int64_t disk_bytes() const { return most_on_disk_; }

 private:
  // The file in which some addresses' bytes lie.
  struct Backer {
    const std::byte* first = nullptr;
    int file = -1;
    std::shared_ptr<const InPlace> source;

    int64_t offset_of(const std::byte* address) const {
      return source ? source->in_file(address - first) : address - first;
    }
    // False if it would have to wait, and the disk is then at work.
    bool try_read(const std::byte* address, std::span<std::byte> into) const;
  };

  Backer find_source(const void* address) const;
  void note_coldness(bool is_cold) const;

  std::filesystem::path folder_;
  size_t host_limit_;
  Descriptor file_;
  std::unique_ptr<Pool> host_;
  std::unique_ptr<Pool> disk_;
  std::byte* disk_start_ = nullptr;
  std::atomic<int64_t> on_disk_ = 0;
  int64_t most_on_disk_ = 0;
  mutable std::atomic<int> cold_batches_ = 0;  // It counts down from the last rows that were not in the page cache.
  mutable std::mutex borrowing_;
  std::map<const std::byte*, std::shared_ptr<const InPlace>, std::greater<>> borrowed_;  // By block.
};

}  // namespace meshwright
