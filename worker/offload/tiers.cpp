#include "worker/offload/tiers.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

namespace meshwright {
namespace {

constexpr size_t kLargestFile = size_t{1} << 44;
constexpr size_t kFileUnit = size_t{2} << 20;
// Linux caches a file in folios as large as the writes that made them, and changing one row of a table in a folio of a
// megabyte takes five times as long as in one of these.
constexpr size_t kWrittenAtOnce = size_t{16} << 10;
// The disk counts as slow until so many tables' batches in a row have found all their rows in the page cache.
constexpr int kColdBatches = 1024;

class PinnedMemory final : public Backing {
 public:
  PinnedMemory(size_t capacity, Tiers::Pin pin) : memory_(reserve_host_memory(capacity)), pin_(std::move(pin)) {}

  std::span<std::byte> range() const override {
    return memory_->range().first(memory_->range().size() / unit() * unit());
  }
  size_t unit() const override { return Tiers::kPinnedAtOnce; }
  bool commit(size_t offset, size_t bytes) override {
    if (!memory_->commit(offset, bytes)) return false;
    for (size_t done = 0; done < bytes; done += unit()) pin_(range().subspan(offset + done, unit()));
    return true;
  }
  void decommit(size_t, size_t) override { fail("pinned memory is kept for good"); }
  void move_down(std::byte* to, const std::byte* from, size_t bytes) override { memory_->move_down(to, from, bytes); }

 private:
  std::unique_ptr<Backing> memory_;
  Tiers::Pin pin_;
};

class MappedFile final : public Backing {
 public:
  MappedFile(const Descriptor& file, const std::filesystem::path& folder) : file_(file), folder_(folder) {
    for (size_t bytes = kLargestFile; range_.empty(); bytes /= 2) {
      require(bytes >= kFileUnit, "cannot map a file in ", folder.string(), ": ", std::strerror(errno));
      void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
      if (start != MAP_FAILED) range_ = {static_cast<std::byte*>(start), bytes};
    }
    madvise(range_.data(), range_.size(), MADV_DONTDUMP);
    madvise(range_.data(), range_.size(), MADV_RANDOM);
  }
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() override { munmap(range_.data(), range_.size()); }

  std::span<std::byte> range() const override { return range_; }
  size_t unit() const override { return kFileUnit; }
  bool commit(size_t offset, size_t bytes) override {
    require(ftruncate(file_.get(), static_cast<off_t>(offset + bytes)) == 0, "cannot have a file of ", offset + bytes,
            " bytes to offload to, in ", folder_.string(), ": ", std::strerror(errno));
    return true;
  }
  void decommit(size_t, size_t) override { fail("the file of offloaded values never shrinks"); }
  void move_down(std::byte* to, const std::byte* from, size_t bytes) override { std::memmove(to, from, bytes); }

 private:
  const Descriptor& file_;
  const std::filesystem::path& folder_;
  std::span<std::byte> range_;
};

// Network file systems lack O_TMPFILE.
Descriptor open_nameless(const std::filesystem::path& folder) {
  std::string name = folder / "offloaded-XXXXXX";
  Descriptor file(mkostemp(name.data(), O_CLOEXEC));
  require(file.valid() && unlink(name.c_str()) == 0, "cannot offload to ", folder.string(), ": ", std::strerror(errno));
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_RANDOM);
  return file;
}

}  // namespace

Tiers::Tiers(std::filesystem::path folder, int64_t host_bytes, Pin pin)
    : folder_(std::move(folder)),
      host_limit_(host_bytes),
      file_(open_nameless(folder_)),
      disk_(std::make_unique<Pool>(std::make_unique<MappedFile>(file_, folder_))),
      disk_start_(disk_->reserved().data()) {
  const size_t capacity = (host_limit_ + kPinnedAtOnce - 1) / kPinnedAtOnce * kPinnedAtOnce;
  if (capacity == 0) return;
  host_ = std::make_unique<Pool>(std::make_unique<PinnedMemory>(capacity, std::move(pin)));
  host_->set_limit(host_limit_);
}

std::byte* Tiers::allocate(size_t bytes) {
  try {
    if (has_host_memory_for(bytes)) return static_cast<std::byte*>(host_->allocate(bytes));
  } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): no gap is large enough, so the disk takes it.
  }
  std::byte* block = reserve(bytes);
  give_room(block, bytes);
  return block;
}

// So that no later write can fail for want of it.
void Tiers::give_room(std::byte* block, size_t bytes) {
  const int error = posix_fallocate(file_.get(), block - disk_start_, static_cast<off_t>(bytes));
  require(error == 0, "its disk has no room to offload ", bytes, " more bytes, beside ", on_disk_.load(),
          " so far, in ", folder_.string(), ": ", std::strerror(error));
  most_on_disk_ = std::max(most_on_disk_, on_disk_ += static_cast<int64_t>(bytes));
}

void Tiers::release(void* block, size_t bytes) {
  if (is_in_host_memory(block)) return host_->release(block);
  on_disk_ -= static_cast<int64_t>(bytes);
  disk_->release(block);
}

std::byte* Tiers::borrow(std::shared_ptr<const InPlace> source) {
  std::byte* block = reserve(source->rows * source->row_bytes);
  const std::lock_guard lock(borrowing_);
  borrowed_[block] = std::move(source);
  return block;
}

bool Tiers::stop_borrowing(const void* block) {
  const std::lock_guard lock(borrowing_);
  return borrowed_.erase(static_cast<const std::byte*>(block)) > 0;
}

Tiers::Backer Tiers::find_source(const void* address) const {
  const auto* byte = static_cast<const std::byte*>(address);
  const std::lock_guard lock(borrowing_);
  const auto found = borrowed_.lower_bound(byte);
  if (found == borrowed_.end() || byte - found->first >= found->second->rows * found->second->row_bytes)
    return {disk_start_, file_.get()};
  return {found->first, found->second->file.descriptor().get(), found->second};
}

bool Tiers::Backer::try_read(const std::byte* address, std::span<std::byte> into) const {
  const iovec place{into.data(), into.size()};
  return std::cmp_equal(preadv2(file, &place, 1, offset_of(address), RWF_NOWAIT), into.size());
}

void Tiers::note_coldness(bool is_cold) const {
  cold_batches_ = is_cold ? kColdBatches : std::max(cold_batches_ - 1, 0);
}

size_t Tiers::pinned_from(const std::byte* address) const {
  return kPinnedAtOnce - (address - host_->reserved().data()) % kPinnedAtOnce;
}

void Tiers::read(const std::byte* from, std::span<std::byte> into) const try {
  if (is_in_host_memory(from)) return void(std::memcpy(into.data(), from, into.size()));
  const Backer backer = find_source(from);
  if (!backer.source) return file_.read_at(from - disk_start_, into);
  backer.source->read(from - backer.first, into);
  backer.source->require_unchanged();
} catch (const Error& error) {
  fail("cannot read what it has offloaded to ", folder_.string(), ": ", error.what());
}

void Tiers::write(std::byte* to, std::span<const std::byte> bytes, Use use) const try {
  if (is_in_host_memory(to)) return void(std::memcpy(to, bytes.data(), bytes.size()));
  if (use == Use::kWhole) return file_.write_at(to - disk_start_, bytes);
  for (size_t done = 0; done < bytes.size(); done += kWrittenAtOnce)
    file_.write_at(to + done - disk_start_, bytes.subspan(done, std::min(kWrittenAtOnce, bytes.size() - done)));
} catch (const Error& error) {
  fail("cannot offload ", bytes.size(), " bytes to ", folder_.string(), ": ", error.what());
}

void Tiers::read_rows(std::span<const Row> rows, size_t bytes) const {
  if (rows.empty()) return;
  const Backer backer = find_source(rows[0].first);
  std::vector<Row> later;
  for (const auto& [from, into] : rows) {
    if (is_in_host_memory(from)) {
      std::memcpy(into, from, bytes);
    } else if (!backer.try_read(from, {into, bytes})) {
      later.emplace_back(from, into);
    }
  }
  note_coldness(!later.empty());
  for (const auto& [from, into] : later) read(from, {into, bytes});
  if (backer.source) backer.source->require_unchanged();
}

void Tiers::expect_rows(std::span<const std::byte* const> rows, size_t bytes) const {
  if (rows.empty()) return;
  const Backer backer = find_source(rows[0]);
  std::vector<std::byte> unused(bytes);
  if (std::ranges::count_if(rows, [&](const std::byte* row) { return !backer.try_read(row, unused); }) > 0)
    note_coldness(true);
}

// Changing a part of a page needs the rest of it.
void Tiers::write_rows(std::span<const Row> rows, size_t bytes) const {
  for (const auto& [to, from] : rows) {
    if (is_cold() && !is_in_host_memory(to))
      posix_fadvise(file_.get(), to - disk_start_, static_cast<off_t>(bytes), POSIX_FADV_WILLNEED);
  }
  for (const auto& [to, from] : rows) write(to, {from, bytes});
}

void Tiers::drop_pages() const { madvise(disk_start_, disk_->usage().reserved, MADV_DONTNEED); }

}  // namespace meshwright
