#include "kernels/common/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <unordered_set>

namespace meshwright {
namespace {

// libtorch keeps some tiny tensors for good. In the pool they could never move, and so would stand in the arena's way.
constexpr size_t kLargestUnpooled = Pool::kAlignment;

Pool& pool() {
  static Pool& instance = *new Pool(reserve_host_memory(2 * static_cast<size_t>(get_phys_pages()) * getpagesize()));
  return instance;
}

thread_local std::span<Place> open_places;
thread_local WorkspaceBound* workspace_bound = nullptr;

// The places that tensors have been given. A raw allocation is freed by its address alone, which may also be that of
// the block around it.
class Loans {
 public:
  void add(void* address) {
    const std::lock_guard lock(mutex_);
    addresses_.insert(address);
  }
  bool end(void* address) {
    const std::lock_guard lock(mutex_);
    return !addresses_.extract(address).empty();
  }

 private:
  std::mutex mutex_;
  std::unordered_multiset<void*> addresses_;
};

Loans& loans() {
  static Loans& instance = *new Loans();
  return instance;
}

void* take(size_t bytes) {
  if (bytes == 0) return nullptr;
  if (void* place = take_place(bytes)) return place;
  return bytes > kLargestUnpooled ? pool().allocate(bytes) : std::aligned_alloc(Pool::kAlignment, kLargestUnpooled);
}

void give_back(void* block) {
  if (!return_place(block)) pool().contains(block) ? pool().release(block) : std::free(block);
}

class PoolAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return adopt(take(bytes)); }
  c10::DeleterFnPtr raw_deleter() const override { return give_back; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

Pool& install_allocator() {
  static PoolAllocator allocator;
  c10::SetCPUAllocator(&allocator, UINT8_MAX);
  // BLAS libraries take their packing buffers from malloc, which should keep them too.
  constexpr int kLargestFromHeap = 32 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargestFromHeap);
  mallopt(M_TRIM_THRESHOLD, 2 * kLargestFromHeap);
  return pool();
}

c10::DataPtr adopt(void* block) { return {block, block, give_back, c10::Device(c10::kCPU)}; }

Steering::Steering(std::span<Place> places) : outer_(std::exchange(open_places, places)) {}

Steering::~Steering() { open_places = outer_; }

void* take_place(size_t bytes) {
  for (Place& place : open_places) {
    if (place.bytes != bytes || std::exchange(place.taken, true)) continue;
    loans().add(place.address);
    return place.address;
  }
  return nullptr;
}

bool return_place(void* block) {
  if (!loans().end(block)) return false;
  for (Place& place : open_places) place.taken = place.taken && place.address != block;
  return true;
}

WorkspaceBound::WorkspaceBound(size_t bytes, bool yields) : bytes_(bytes), yields_(yields) { workspace_bound = this; }

WorkspaceBound::~WorkspaceBound() { workspace_bound = nullptr; }

void* WorkspaceBound::allocate(Pool& pool, size_t bytes) {
  WorkspaceBound* bound = workspace_bound;
  TORCH_CHECK_WITH(OutOfMemoryError, bound == nullptr || bytes <= bound->bytes_, "a workspace is too large");
  try {
    return pool.allocate(bytes);
  } catch (const OutOfMemory& lack) {
    if (bound == nullptr || !bound->yields_) throw;
    bound->shortage = lack;
    C10_THROW_ERROR(OutOfMemoryError, lack.what());
  }
}

}  // namespace meshwright
