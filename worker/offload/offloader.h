#pragma once

#include <future>

#include "base/task_thread.h"
#include "comm/collectives/queues.h"
#include "kernels/common/kernel.h"
#include "worker/offload/changed_rows.h"
#include "worker/offload/conveyor.h"
#include "worker/offload/row_cache.h"

namespace meshwright {

// A worker's offloaded values, and their ways to and from the device. Such a value is a row-major CPU tensor whose
// memory lies in the tiers. It must outlive them all, and only the worker's thread may use it or drop one of them.
class Offloader {
 public:
  struct Device {
    const Target& target;
    Queues& queues;
    Tiers::Pin pin;
    std::function<std::optional<Conveyor::Link>()> open_link;
    std::function<at::Tensor(const TensorType&)> allocate_cache;
    std::function<void()> on_progress;  // In work that may take long.
  };
  struct Figures {
    int64_t lookups = 0;
    int64_t misses = 0;
    int64_t prefetched = 0;
  };

  Offloader(const std::filesystem::path& folder, int64_t host_bytes, Device device);

  const Tiers& tiers() const { return tiers_; }
  const Figures& figures() const { return figures_; }
  const Target& target() const { return device_.target; }
  bool holds(const at::Tensor& tensor) const { return tiers_.holds(tensor.const_data_ptr()); }
  // Unfilled. One without elements is the device's.
  at::Tensor allocate(const Shape& shape, at::ScalarType dtype);
  // Its memory in the tiers is only made when it is settled.
  at::Tensor allocate_lazily(std::shared_ptr<Recipe> recipe);
  // Its bytes stay in the user's file until it is changed.
  at::Tensor allocate_in_place(const Shape& shape, at::ScalarType dtype, std::shared_ptr<const InPlace> source);
  // Null unless it is still so. Its cache has then been written back.
  LazyRows* lazy_rows_of(const at::Tensor& tensor);

  // Between dense tensors of the same bytes, one of which is offloaded. It begins after the compute queue's work so
  // far.
  using Copy = std::pair<at::Tensor, at::Tensor>;
  void copy(const Copy& ends);
  // Likewise, but on a thread that copies one way. The tensors must be held until it has ended.
  std::future<void> begin(const std::vector<Copy>& copies, bool fetches);
  // To and from the same number of rows of an offloaded value.
  void fetch_rows(const at::Tensor& offloaded, int64_t first, const at::Tensor& part);
  void offload_rows(const at::Tensor& part, const at::Tensor& offloaded, int64_t first);
  at::Tensor clone(const at::Tensor& offloaded);

  // The next run has these inputs, and tables of so many bytes. `room` gives what it leaves free for more caches.
  void expect_tables(const Tensors& inputs, int64_t table_bytes, const std::function<int64_t()>& room);
  RowCache& cache_of(const at::Tensor& table, int64_t least_bytes);
  void count(int64_t lookups, int64_t misses) { figures_.lookups += lookups, figures_.misses += misses; }
  // Whether the last rows that the disk was asked for had to be waited for, or would have.
  bool is_disk_slow() const { return tiers_.is_cold(); }
  // Has the disk read those of the rows that the table's cache lacks, beside the computing. Any address is harmless.
  void prefetch(const void* table, std::span<const int64_t> rows);
  void prepare_to_change(const at::Tensor& table);
  void note_changes(const at::Tensor& table, std::span<const int64_t> rows);
  void write_back(const at::Tensor& offloaded);
  // Its memory in the tiers is then up to date.
  void settle(const at::Tensor& offloaded);
  void drop_caches();

  // From now on, for as long as the value's memory lasts. Null until then.
  void follow_changes(const at::Tensor& offloaded, ChangedRows::Base base);
  ChangedRows* changes_of(const at::Tensor& offloaded);

 private:
  struct Lane {
    Conveyor conveyor;
    TaskThread thread;
  };
  struct Cached {
    RowCache cache;
    int64_t table_bytes = 0;
    int64_t bytes = 0;
  };

  at::Tensor tensor_over(std::byte* block, const Shape& shape, at::ScalarType dtype);
  void copy_in_tiers(const at::Tensor& from, const at::Tensor& to);
  std::function<void(const Conveyor&)> prepare(const Copy& ends, const Mark& after);

  Device device_;
  Tiers tiers_;
  Conveyor own_;
  std::map<const void*, LazyRows> lazy_;        // By the table's address.
  std::map<const void*, Cached> caches_;        // Likewise.
  std::map<const void*, ChangedRows> changes_;  // Likewise.
  double cached_share_ = 0;                     // Of a table that gets a cache now.
  int64_t all_table_bytes_ = 0;                 // The most that have wanted caches at once.
  int64_t room_ = 0;                            // That is left for caches in this run.
  Figures figures_;
  Lane fetching_;
  Lane offloading_;
};

}  // namespace meshwright
