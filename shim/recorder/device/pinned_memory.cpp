#include "shim/recorder/device/pinned_memory.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <mutex>
#include <unordered_set>

namespace meshwright {
namespace {

// It remembers its blocks only so that `is_pinned` can answer.
class PinnedAllocator : public at::HostAllocator {
 public:
  static PinnedAllocator& get() {
    static auto& allocator = *new PinnedAllocator();
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* block = c10::alloc_cpu(bytes);
    const std::lock_guard lock(mutex_);
    blocks_.insert(block);
    return {block, block, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  // No copy is ever in flight, and nothing is cached.
  bool record_event(void*, void*, c10::Stream) override { return false; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

  bool holds(const void* block) {
    const std::lock_guard lock(mutex_);
    return blocks_.contains(block);
  }

 private:
  // One DataLoader may fork while another's thread is pinning.
  PinnedAllocator() {
    auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* block) {
    {
      const std::lock_guard lock(get().mutex_);
      get().blocks_.erase(block);
    }
    c10::free_cpu(block);
  }

  std::mutex mutex_;
  std::unordered_set<const void*> blocks_;
};

}  // namespace

c10::Allocator* pinned_allocator() { return &PinnedAllocator::get(); }

bool is_pinned_block(const void* data) { return data != nullptr && PinnedAllocator::get().holds(data); }

void replace_cuda_pinning(bool on) {
  static at::HostAllocator* const real = at::getHostAllocator(at::kCUDA);
  at::setHostAllocator(at::kCUDA, on ? &PinnedAllocator::get() : real);
}

}  // namespace meshwright
