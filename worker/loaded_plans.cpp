#include "worker/loaded_plans.h"

#include <malloc.h>

namespace meshwright {
namespace {

constexpr int64_t kMostPreparedBytes = int64_t{48} << 20;
// The segments of one step stay, however large its model.
constexpr size_t kLeastPrepared = 8;

// It walks the heap, so it is not for every run.
int64_t heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

}  // namespace

void LoadedPlans::unload(int id) {
  if (auto entry = plans_.extract(id)) drop_executor(entry.mapped());
}

void LoadedPlans::drop_executor(Entry& entry) {
  if (!std::exchange(entry.executor, nullptr)) return;
  prepared_.erase(entry.place);
  prepared_bytes_ -= entry.bytes;
}

void LoadedPlans::run(int id, const Ints& sizes, const std::function<void(Executor&, bool)>& use) {
  Entry& entry = plans_.at(id);
  auto run_it = [&] {
    entry.executor->resize(sizes);
    use(*entry.executor, std::exchange(entry.last_sizes, sizes) != sizes);
  };
  if (entry.executor) {
    prepared_.splice(prepared_.end(), prepared_, entry.place);
    return run_it();
  }
  const int64_t before = heap_bytes();
  entry.executor = prepare_(entry.encoded.bytes, entry.sizing);
  entry.place = prepared_.insert(prepared_.end(), id);
  run_it();  // Which makes its kernels.
  // What it has freed meanwhile, such as a library's cache of kernels, must not hide its own size.
  prepared_bytes_ += entry.bytes = std::max(heap_bytes() - before, std::ssize(entry.encoded.bytes));
  while (prepared_bytes_ > kMostPreparedBytes && prepared_.size() > kLeastPrepared)
    drop_executor(plans_.at(prepared_.front()));
}

}  // namespace meshwright
