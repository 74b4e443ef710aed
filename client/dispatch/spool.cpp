#include "client/dispatch/spool.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>

#include "base/error.h"
#include "comm/files/shelf_files.h"

namespace meshwright {
namespace {

constexpr size_t kLargestCopied = 16 << 10;
constexpr size_t kChunkBytes = 96 << 10;
constexpr int64_t kMostWaiting = int64_t{256} << 20;
constexpr int64_t kMostFailed = int64_t{16} << 20;

Descriptor open_nameless_file() {
  std::string name = scratch_folder() / "meshwright-journal-XXXXXX";
  Descriptor file(mkostemp(name.data(), O_CLOEXEC));
  require(file.valid(), std::strerror(errno));
  unlink(name.c_str());
  return file;
}

}  // namespace

void Spool::append(const Blob& piece) {
  const bool large = piece.bytes.size() > kLargestCopied;
  if (!tail_.empty() && (large || tail_.size() + piece.bytes.size() > kChunkBytes))
    seal(Blob::of(std::exchange(tail_, {})));
  if (large) return seal(piece);
  tail_.insert(tail_.end(), piece.bytes.begin(), piece.bytes.end());
}

void Spool::seal(Blob chunk) {
  const int64_t offset = std::exchange(sealed_bytes_, sealed_bytes_ + std::ssize(chunk.bytes));
  const std::lock_guard lock(mutex_);
  waiting_bytes_ += std::ssize(chunk.bytes);
  unwritten_.emplace(offset, chunk);
  thread_.post([this, offset, chunk = std::move(chunk)] { write(offset, chunk); });
}

void Spool::write(int64_t offset, const Blob& chunk) {
  std::optional<std::string> problem;
  try {
    if (!file_.valid()) file_ = open_nameless_file();
    file_.write_at(offset, chunk.bytes);
  } catch (const Error& error) {
    problem = concat("the journal cannot be written to ", scratch_folder().string(), " (", error.what(), ')');
  }
  const std::lock_guard lock(mutex_);
  waiting_bytes_ -= std::ssize(chunk.bytes);
  if (problem) {
    failed_bytes_ += std::ssize(chunk.bytes);
    problem_ = *problem;
  } else {
    unwritten_.erase(offset);
  }
  written_.notify_all();
}

Blob Spool::read(int64_t offset, int64_t size) const {
  if (offset >= sealed_bytes_) {
    const auto first = tail_.begin() + (offset - sealed_bytes_);
    return Blob::of({first, first + size});
  }
  {
    const std::lock_guard lock(mutex_);
    if (const auto after = unwritten_.upper_bound(offset); after != unwritten_.begin()) {
      const auto& [start, chunk] = *std::prev(after);
      if (offset < start + std::ssize(chunk.bytes)) return chunk.part(offset - start, size);
    }
  }
  Blob bytes = Blob::allocate(size);
  file_.read_at(offset, bytes.bytes);
  return bytes;
}

std::optional<std::string> Spool::await_disk() {
  std::unique_lock lock(mutex_);
  written_.wait(lock, [&] { return waiting_bytes_ <= kMostWaiting; });
  return failed_bytes_ > kMostFailed ? std::optional(problem_) : std::nullopt;
}

}  // namespace meshwright
