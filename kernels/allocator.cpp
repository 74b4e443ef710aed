#include "kernels/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <sys/sysinfo.h>
#include <unistd.h>

namespace meshwright {
namespace {

Pool& pool() {
  static Pool& instance = *new Pool(2 * static_cast<size_t>(get_phys_pages()) * getpagesize());
  return instance;
}

class PoolAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes == 0 ? nullptr : pool().allocate(bytes);
    return {block, block, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static void release(void* block) { pool().release(block); }
};

}  // namespace

Pool& install_allocator() {
  static PoolAllocator allocator;
  c10::SetCPUAllocator(&allocator, UINT8_MAX);
  // BLAS libraries take their packing buffers from malloc, which should keep them too.
  constexpr int kLargestFromHeap = 32 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargestFromHeap);
  mallopt(M_TRIM_THRESHOLD, 8 * kLargestFromHeap);
  return pool();
}

}  // namespace meshwright
