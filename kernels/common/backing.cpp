#include "kernels/common/backing.h"

#include <sys/mman.h>

#include <cstring>

#include "base/error.h"

namespace meshwright {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

class HostMemory final : public Backing {
 public:
  explicit HostMemory(size_t capacity) {
    for (size_t pages = (capacity + kHugePage - 1) / kHugePage; range_.empty(); pages /= 2) {
      require(pages > 0, "the system gives the worker no address space for tensors");
      void* start = mmap(nullptr, pages * kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (start != MAP_FAILED) range_ = {static_cast<std::byte*>(start), pages * kHugePage};
    }
    madvise(range_.data(), range_.size(), MADV_HUGEPAGE);
  }
  ~HostMemory() override { munmap(range_.data(), range_.size()); }

  std::span<std::byte> range() const override { return range_; }
  size_t unit() const override { return kHugePage; }
  bool commit(size_t offset, size_t bytes) override {
    return mprotect(range_.data() + offset, bytes, PROT_READ | PROT_WRITE) == 0;
  }
  void decommit(size_t offset, size_t bytes) override { madvise(range_.data() + offset, bytes, MADV_DONTNEED); }
  void move_down(std::byte* to, const std::byte* from, size_t bytes) override { std::memmove(to, from, bytes); }

 private:
  std::span<std::byte> range_;
};

}  // namespace

std::unique_ptr<Backing> reserve_host_memory(size_t capacity) { return std::make_unique<HostMemory>(capacity); }

}  // namespace meshwright
