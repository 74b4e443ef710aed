#include "worker/offload/offloader.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <numeric>

#include "kernels/common/allocator.h"

namespace meshwright {
namespace {

// The rest is for what the script comes to hold, so that no cache has to go for each small value.
constexpr double kCachesShare = 0.875;
// A table whose every row has a place still needs spare ways, as its rows fall unevenly into the sets.
constexpr int64_t kMostWaysPerRow = 2;
// A lazy table's index takes host memory. So once it has stored this part of its rows, it is made in full.
constexpr int64_t kMostLazyShare = 8;

std::span<std::byte> span_of(const at::Tensor& dense) {
  return {static_cast<std::byte*>(dense.data_ptr()), dense.nbytes()};
}

std::byte* row_of(const at::Tensor& dense, int64_t row) {
  return span_of(dense).data() + row * dense.stride(0) * dense.element_size();
}

template <class Visit>
void for_each_few(std::span<const int64_t> rows, const Recipe& recipe, Visit visit) {
  const size_t step = recipe.rows_at_once();
  for (size_t done = 0; done < rows.size(); done += step) visit(rows.subspan(done, std::min(step, rows.size() - done)));
}

}  // namespace

Offloader::Offloader(const std::filesystem::path& folder, int64_t host_bytes, Device device)
    : device_(std::move(device)),
      tiers_(folder, device_.target.can.has_own_memory ? host_bytes : 0, device_.pin),
      own_(tiers_, device_.open_link(), Tiers::Use::kByRows),
      fetching_{{tiers_, device_.open_link(), Tiers::Use::kWhole}},
      offloading_{{tiers_, device_.open_link(), Tiers::Use::kWhole}} {}

at::Tensor Offloader::allocate(const Shape& shape, at::ScalarType dtype) {
  if (product(shape) == 0) return at::empty(shape, device_.target.options(dtype));
  return tensor_over(tiers_.allocate(product(shape) * at::elementSize(dtype)), shape, dtype);
}

at::Tensor Offloader::tensor_over(std::byte* block, const Shape& shape, at::ScalarType dtype) {
  auto release = [this, bytes = product(shape) * at::elementSize(dtype)](void* address) {
    caches_.erase(address);
    changes_.erase(address);
    tiers_.release(address, lazy_.erase(address) > 0 || tiers_.stop_borrowing(address) ? 0 : bytes);
  };
  return at::from_blob(block, shape, release, at::dtype(dtype));
}

at::Tensor Offloader::allocate_lazily(std::shared_ptr<Recipe> recipe) {
  const TensorType type = recipe->type();
  const auto dtype = static_cast<at::ScalarType>(type.dtype);
  if (type.elements() == 0) return allocate(type.shape, dtype);
  std::byte* block = tiers_.reserve(type.bytes());
  lazy_.try_emplace(block, tiers_, std::move(recipe));
  return tensor_over(block, type.shape, dtype);
}

at::Tensor Offloader::allocate_in_place(const Shape& shape, at::ScalarType dtype,
                                        std::shared_ptr<const InPlace> source) {
  return tensor_over(tiers_.borrow(std::move(source)), shape, dtype);
}

void Offloader::prepare_to_change(const at::Tensor& table) {
  if (!tiers_.is_borrowed(table.const_data_ptr())) return;
  tiers_.give_room(span_of(table).data(), table.nbytes());
  copy_in_tiers(table, table);
  tiers_.stop_borrowing(table.const_data_ptr());
}

void Offloader::copy_in_tiers(const at::Tensor& from, const at::Tensor& to) {
  std::vector<std::byte> passage(std::min(from.nbytes(), Conveyor::kPassageBytes));
  for (size_t done = 0; done < from.nbytes(); done += passage.size()) {
    const std::span part = std::span(passage).first(std::min(passage.size(), from.nbytes() - done));
    tiers_.read(&span_of(from)[done], part);
    tiers_.write(&span_of(to)[done], part);
    device_.on_progress();
  }
}

void Offloader::prefetch(const void* table, std::span<const int64_t> rows) {
  const auto known = caches_.find(table);
  if (known == caches_.end()) return;
  RowCache& cache = known->second.cache;
  std::vector<const std::byte*> missing = cache.find_missing(rows);
  figures_.prefetched += std::ssize(missing);
  fetching_.thread.post(
      [this, missing = std::move(missing), bytes = cache.row_bytes()] { tiers_.expect_rows(missing, bytes); });
}

LazyRows* Offloader::lazy_rows_of(const at::Tensor& tensor) {
  const auto found = lazy_.find(tensor.const_data_ptr());
  if (found == lazy_.end()) return nullptr;
  write_back(tensor);
  return &found->second;
}

std::function<void(const Conveyor&)> Offloader::prepare(const Copy& ends, const Mark& after) {
  const std::span<std::byte> from = span_of(ends.first);
  const std::span<std::byte> to = span_of(ends.second);
  require(from.size() == to.size(), "an offloaded value has another size than its plan expects");
  if (from.empty()) return [](const Conveyor&) {};
  if (holds(ends.second)) return [=](const Conveyor& conveyor) { conveyor.offload(from, to.data(), after); };
  settle(ends.first);
  return [=](const Conveyor& conveyor) { conveyor.fetch(from.data(), to, after); };
}

void Offloader::copy(const Copy& ends) { prepare(ends, device_.queues.mark())(own_); }

std::future<void> Offloader::begin(const std::vector<Copy>& copies, bool fetches) {
  const Mark now = device_.queues.mark();
  std::vector<std::function<void(const Conveyor&)>> parts;
  for (const Copy& ends : copies) parts.push_back(prepare(ends, now));
  Lane& lane = fetches ? fetching_ : offloading_;
  const auto task = std::make_shared<std::packaged_task<void()>>([parts = std::move(parts), &lane] {
    for (const auto& part : parts) part(lane.conveyor);
  });
  std::future<void> ended = task->get_future();
  lane.thread.post([task] { (*task)(); });
  return ended;
}

void Offloader::fetch_rows(const at::Tensor& offloaded, int64_t first, const at::Tensor& part) {
  own_.fetch(row_of(offloaded, first), span_of(part), device_.queues.mark());
}

void Offloader::offload_rows(const at::Tensor& part, const at::Tensor& offloaded, int64_t first) {
  own_.offload(span_of(part), row_of(offloaded, first), device_.queues.mark());
}

at::Tensor Offloader::clone(const at::Tensor& offloaded) {
  if (LazyRows* lazy = lazy_rows_of(offloaded)) {
    at::Tensor copy = allocate_lazily(lazy->recipe);
    for_each_few(lazy->stored_rows(), *lazy->recipe,
                 [&](auto rows) { lazy_rows_of(copy)->write(rows, lazy->read(rows)); });
    return copy;
  }
  settle(offloaded);
  at::Tensor copy = allocate(offloaded.sizes().vec(), offloaded.scalar_type());
  copy_in_tiers(offloaded, copy);
  return copy;
}

// When another segment brings more tables, the room is shared out anew.
void Offloader::expect_tables(const Tensors& inputs, int64_t table_bytes, const std::function<int64_t()>& room) {
  if (table_bytes == 0) return;
  int64_t all = table_bytes;
  for (const auto& entry : caches_) all += entry.second.table_bytes;
  for (const at::Tensor& input : inputs) {
    const auto known = input.defined() ? caches_.find(input.const_data_ptr()) : caches_.end();
    if (known != caches_.end()) all -= known->second.table_bytes;
  }
  if (all > all_table_bytes_) drop_caches();
  all_table_bytes_ = std::max(all_table_bytes_, all);
  int64_t whole = room_ = std::max<int64_t>(room(), 0);
  for (const auto& entry : caches_) whole += entry.second.bytes;
  cached_share_ = kCachesShare * static_cast<double>(whole) / static_cast<double>(all_table_bytes_);
}

RowCache& Offloader::cache_of(const at::Tensor& table, int64_t least_bytes) {
  if (const auto known = caches_.find(table.const_data_ptr()); known != caches_.end()) return known->second.cache;
  const int64_t row_bytes = table.size(1) * table.element_size();
  const double granted = std::min(cached_share_ * static_cast<double>(table.nbytes()), static_cast<double>(room_)) /
                         static_cast<double>(row_bytes + RowCache::kIndexBytes);
  const auto wanted = static_cast<int64_t>(std::min(granted, static_cast<double>(kMostWaysPerRow * table.size(0))));
  const Steering into_pool;
  at::Tensor memory = device_.allocate_cache(
      {static_cast<DType>(table.scalar_type()), {std::max(wanted, least_bytes / row_bytes), table.size(1)}});
  const int64_t bytes = Block::aligned(static_cast<int64_t>(memory.nbytes()));
  room_ = std::max<int64_t>(room_ - bytes, 0);
  Cached made{{tiers_, span_of(table).data(), lazy_rows_of(table), std::move(memory)},
              static_cast<int64_t>(table.nbytes()),
              bytes};
  return caches_.emplace(table.const_data_ptr(), std::move(made)).first->second.cache;
}

void Offloader::note_changes(const at::Tensor& table, std::span<const int64_t> rows) {
  if (ChangedRows* changes = changes_of(table)) changes->add(rows);
  const auto lazy = lazy_.find(table.const_data_ptr());
  if (lazy != lazy_.end() && lazy->second.stored() > table.size(0) / kMostLazyShare) settle(table);
}

void Offloader::write_back(const at::Tensor& offloaded) {
  const auto known = caches_.find(offloaded.const_data_ptr());
  if (known != caches_.end()) known->second.cache.write_back();
}

void Offloader::settle(const at::Tensor& offloaded) {
  LazyRows* lazy = lazy_rows_of(offloaded);
  if (lazy == nullptr) return write_back(offloaded);
  tiers_.give_room(span_of(offloaded).data(), offloaded.nbytes());
  const int64_t step = lazy->recipe->rows_at_once();
  for (int64_t first = 0; first < offloaded.size(0); first += step) {
    std::vector<int64_t> rows(std::min(step, offloaded.size(0) - first));
    std::iota(rows.begin(), rows.end(), first);
    tiers_.write(row_of(offloaded, first), span_of(lazy->read(rows)));
    device_.on_progress();
  }
  if (const auto known = caches_.find(offloaded.const_data_ptr()); known != caches_.end())
    known->second.cache.end_laziness();
  lazy_.erase(offloaded.const_data_ptr());
}

void Offloader::follow_changes(const at::Tensor& offloaded, ChangedRows::Base base) {
  changes_.insert_or_assign(offloaded.const_data_ptr(), ChangedRows(base, offloaded.size(0)));
}

ChangedRows* Offloader::changes_of(const at::Tensor& offloaded) {
  const auto found = changes_.find(offloaded.const_data_ptr());
  return found == changes_.end() ? nullptr : &found->second;
}

void Offloader::drop_caches() {
  for (auto& entry : caches_) entry.second.cache.write_back();
  caches_.clear();
}

}  // namespace meshwright
