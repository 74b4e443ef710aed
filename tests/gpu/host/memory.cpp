#include "tests/gpu/host/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>

namespace meshwright::host_gpu {
namespace {

constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

const int device_key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
std::atomic<int64_t> unused_bytes = kMemoryBytes;

struct Ranges {
  std::mutex mutex;
  std::map<const void*, std::pair<size_t, Space>, std::greater<>> by_start;
}& ranges = *new Ranges();

}  // namespace

bool charge(int64_t bytes) {
  if ((unused_bytes -= bytes) >= 0) return true;
  unused_bytes += bytes;
  return false;
}

size_t free_bytes() { return unused_bytes; }

void note_range(const void* start, size_t bytes, Space space) {
  const std::lock_guard lock(ranges.mutex);
  ranges.by_start[start] = {bytes, space};
}

size_t forget_range(const void* start) {
  const std::lock_guard lock(ranges.mutex);
  return ranges.by_start.extract(start).mapped().first;
}

Space space_of(const void* address) {
  const std::lock_guard lock(ranges.mutex);
  const auto range = ranges.by_start.lower_bound(address);
  const bool within =
      range != ranges.by_start.end() && address < static_cast<const char*>(range->first) + range->second.first;
  return within ? range->second.second : Space::kPageable;
}

void* reserve(size_t bytes) {
  void* start = mmap(nullptr, bytes + getpagesize(), PROT_NONE, kAnonymous, -1, 0);
  note_range(start, bytes, Space::kDevice);
  return start;
}

void map(void* start, size_t bytes) {
  pkey_mprotect(start, bytes, PROT_READ | PROT_WRITE, device_key);
  madvise(start, bytes, MADV_HUGEPAGE);
}

void unmap(void* start, size_t bytes) {
  static_cast<void>(mmap(start, bytes, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0));
}

Access::Access() { pkey_set(device_key, 0); }

Access::~Access() { pkey_set(device_key, PKEY_DISABLE_ACCESS); }

}  // namespace meshwright::host_gpu
