#include "worker/store.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "ops/offloading.h"

namespace meshwright {
namespace {

// A value that would take more than this part of the device is offloaded as it arrives.
constexpr int64_t kLargestShare = 4;

}  // namespace

Store::Store(Backend& backend, Saver& saver, Offloader* offloader, int64_t expected_limit)
    : backend_(backend),
      pool_(backend.pool()),
      saver_(saver),
      offloader_(offloader),
      limit_(offloader == nullptr ? INT64_MAX : expected_limit) {}

void Store::set_limit(int64_t bytes) {
  limit_ = bytes;
  pool_.set_limit(bytes);
}

const at::Tensor& Store::find(int64_t handle) const {
  const auto found = values_.find(handle);
  require(found != values_.end(), "the worker holds no value ", handle);
  return found->second;
}

void Store::put(int64_t handle, at::Tensor tensor, bool weight) {
  erase(handle);
  if (weight) weight_bytes_[handle] = static_cast<int64_t>(tensor.nbytes());
  if (is_offloaded(tensor)) return void(values_[handle] = std::move(tensor));
  if (offloader_ != nullptr) last_used_[handle] = ++uses_;
  track(values_[handle] = std::move(tensor));
}

void Store::erase(int64_t handle) {
  values_.erase(handle);
  weight_bytes_.erase(handle);
  last_used_.erase(handle);
  roomy_.erase(handle);
  casts_.erase(handle);
  marks_.erase(handle);
}

const at::Tensor& Store::track(const at::Tensor& tensor) {
  constexpr size_t kLeastSwept = 1024;
  if (storages_.size() > 4 * values_.size() + kLeastSwept)
    std::erase_if(storages_, [](const auto& entry) { return entry.second.expired(); });
  storages_.insert_or_assign(tensor.storage().data(), tensor.storage().getWeakStorageImpl());
  return tensor;
}

at::Tensor Store::download(int64_t handle, int64_t offset, int64_t bytes) {
  settle(handle);
  const std::span<const std::byte> whole = bytes_of(handle);
  require(offset >= 0 && bytes >= 0 && bytes <= std::ssize(whole) - offset, "value ", handle, " has no such bytes");
  if (is_offloaded(find(handle))) {
    const Blob copy = Blob::allocate(bytes);  // The pool may have no room.
    offloader_->tiers().read(whole.data() + offset, copy.bytes);
    return at::from_blob(
        copy.bytes.data(), {bytes}, [copy](void*) {}, at::dtype(at::kByte));
  }
  const at::Tensor part =
      tensor_at(const_cast<std::byte*>(whole.data()) + offset, {bytes}, {1}, backend_.target().options(at::kByte));
  const auto made = marks_.find(handle);
  return backend_.download(part, made == marks_.end() ? nullptr : made->second);
}

std::span<const std::byte> Store::bytes_of(int64_t handle) {
  const at::Tensor& tensor = dense(handle);
  if (is_offloaded(tensor)) offloader_->write_back(tensor);
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()};
}

void Store::settle(int64_t handle) {
  if (offloader_ == nullptr || offloader_->lazy_rows_of(find(handle)) == nullptr) return;
  make_room(ops::kRecipeScratchBytes);
  offloader_->settle(find(handle));
}

void Store::release(int64_t handle) {
  if (values_.contains(handle)) saver_.await(find(handle).const_data_ptr());
  erase(handle);
}

int64_t Store::weight_bytes() const {
  int64_t bytes = 0;
  for (const auto& entry : weight_bytes_) bytes += entry.second;
  return bytes;
}

// In place, so that it needs no room.
const at::Tensor& Store::dense(int64_t handle) {
  const auto roomy = roomy_.extract(handle);
  if (!roomy) return find(handle);
  at::Tensor& tensor = values_.at(handle);
  marks_.erase(handle);
  // A tiny one lies outside the pool.
  if (!pool_.contains(tensor.const_data_ptr())) return tensor = tensor.clone(at::MemoryFormat::Contiguous);
  const int64_t count = product(std::span(tensor.sizes()).first(roomy.mapped()));
  const auto bytes = static_cast<int64_t>(tensor.nbytes());
  const c10::Storage storage = tensor.storage();
  pool_.close_gaps(tensor.data_ptr(), count, bytes / count, static_cast<int64_t>(storage.nbytes()) / count);
  storage.set_nbytes(bytes);
  return tensor = tensor_in(storage, tensor.sizes(), tensor.scalar_type());
}

at::Tensor Store::with_room(int64_t handle, const Executor::Growth& growth) {
  const Shape shape = find(handle).sizes().vec();
  TensorType room{static_cast<DType>(find(handle).scalar_type()), shape};
  room.shape.at(growth.dim) = growth.capacity;
  const auto roomy = roomy_.find(handle);
  if (roomy != roomy_.end() && roomy->second == growth.dim &&
      static_cast<int64_t>(find(handle).storage().nbytes()) == room.bytes())
    return find(handle);
  const at::Tensor old = dense(handle);
  const at::Tensor grown = track(allocate_on_device(room)).narrow(growth.dim, 0, shape[growth.dim]).copy_(old);
  saver_.await(old.const_data_ptr());
  return grown;
}

void Store::offload(int64_t handle) {
  const at::Tensor& tensor = dense(handle);
  last_used_.erase(handle);
  if (is_offloaded(tensor) || tensor.numel() == 0) return;
  at::Tensor home = offloader_->allocate(tensor.sizes().vec(), tensor.scalar_type());
  offloader_->copy({tensor, home});
  saver_.await(tensor.const_data_ptr());
  casts_.erase(handle);
  marks_.erase(handle);
  values_[handle] = std::move(home);
}

void Store::fetch(int64_t handle) {
  settle(handle);
  if (const at::Tensor home = find(handle); is_offloaded(home)) {
    const at::Tensor tensor = allocate_on_device({static_cast<DType>(home.scalar_type()), home.sizes().vec()});
    offloader_->copy({home, tensor});
    saver_.await(home.const_data_ptr());
    track(values_[handle] = tensor);
  }
  last_used_[handle] = ++uses_;
}

// A value that something else refers to is an input of the coming run.
void Store::evict_while(const std::function<bool()>& lacks_room) {
  if (offloader_ == nullptr || !lacks_room()) return;
  std::map<int64_t, int64_t> by_age;
  for (const auto& [handle, used] : last_used_) {
    if (find(handle).use_count() == 1) by_age[used] = handle;
  }
  for (auto oldest = by_age.begin(); oldest != by_age.end() && lacks_room(); ++oldest) offload(oldest->second);
  if (lacks_room()) offloader_->drop_caches();
}

// First those go that make room for the others.
void Store::place_inputs(const Executor& executor, const std::vector<int64_t>& handles) {
  const Plan& plan = executor.plan();
  Tensors placed;
  for (const bool offloaded : {true, false}) {
    for (size_t index = 0; index < handles.size(); ++index) {
      const BufferId id = plan.inputs.at(index).buffer;
      if (!executor.holds(id) || plan.buffers[id].offloaded != offloaded) continue;
      offloaded ? offload(handles[index]) : fetch(handles[index]);
      placed.push_back(find(handles[index]));
    }
  }
}

void Store::make_room(int64_t bytes) {
  auto lacks_room = [&] { return static_cast<int64_t>(pool_.usage().live) + Block::aligned(bytes) > limit_; };
  if (lacks_room()) casts_.clear();
  while (!roomy_.empty() && lacks_room()) dense(roomy_.begin()->first);
  evict_while(lacks_room);
  auto find_owner = [this](const void* block) -> std::function<void(void*)> {
    const auto known = storages_.find(block);
    const auto storage = known == storages_.end() ? c10::intrusive_ptr<c10::StorageImpl>() : known->second.lock();
    if (!storage) return nullptr;
    return [this, storage, block](void* address) {
      storage->set_data_ptr(backend_.adopt(address)).release_context();
      storages_.insert_or_assign(address, std::move(storages_.extract(block).mapped()));
      marks_.clear();
    };
  };
  pool_.make_room(bytes, find_owner, [this](const void* block) { saver_.await(block); });
}

void Store::shrink() {
  evict_while([&] { return static_cast<int64_t>(pool_.usage().live) > limit_ / 2; });
  const Pool::Usage usage = pool_.usage();
  make_room(static_cast<int64_t>(usage.reserved - usage.live));
  backend_.trim();
}

at::Tensor Store::allocate(const TensorType& type) {
  if (offloader_ == nullptr || type.bytes() <= limit_ / kLargestShare) return allocate_on_device(type);
  return offloader_->allocate(type.shape, static_cast<at::ScalarType>(type.dtype));
}

at::Tensor Store::staging_for(const at::Tensor& tensor) {
  return is_offloaded(tensor) ? tensor : backend_.staging_for(tensor);
}

void Store::note_progress(const at::Tensor& tensor) const {
  if (is_offloaded(tensor)) offloader_->tiers().drop_pages();
}

at::Tensor Store::allocate_cache(const TensorType& type) {
  return track(at::empty(type.shape, backend_.target().options(static_cast<at::ScalarType>(type.dtype))));
}

at::Tensor Store::allocate_on_device(const TensorType& type) {
  make_room(type.bytes());
  return at::empty(type.shape, backend_.target().options(static_cast<at::ScalarType>(type.dtype)));
}

Tensors Store::take_inputs(const Executor& executor, const std::vector<int64_t>& handles) {
  const Plan& plan = executor.plan();
  Tensors inputs(plan.inputs.size());
  // From the end, as the casts stand there, and are found by their sources.
  for (size_t index = inputs.size(); index-- > 0;) {
    const Binding& binding = plan.inputs[index];
    if (!executor.holds(binding.buffer)) continue;
    const int64_t handle = handles.at(binding.cast_of < 0 ? index : binding.cast_of);
    if (binding.cast_of >= 0) {
      if (auto cast = casts_.extract(handle)) inputs[index] = std::move(cast.mapped());
      continue;
    }
    const auto growth = executor.growing_inputs().find(binding.buffer);
    const bool grows = growth != executor.growing_inputs().end() && find(handle).numel() > 0;
    inputs[index] = grows ? with_room(handle, growth->second) : dense(handle);
    if (binding.weight) weight_bytes_[handle] = static_cast<int64_t>(inputs[index].nbytes());
    if (!binding.kept) erase(handle);
  }
  for (size_t index = handles.size(); index < inputs.size(); ++index) {
    const Binding& binding = plan.inputs[index];
    const DType dtype = plan.buffers[binding.buffer].type.dtype;
    at::Tensor& cast = inputs[index];
    if (!executor.holds(binding.buffer)) continue;
    if (!cast.defined() || cast.scalar_type() != static_cast<at::ScalarType>(dtype)) {
      cast.reset();
      make_room(inputs[binding.cast_of].numel() * item_size(dtype));
      cast = track(inputs[binding.cast_of].to(static_cast<at::ScalarType>(dtype)));
    }
    if (binding.kept) casts_[handles.at(binding.cast_of)] = cast;
  }
  return inputs;
}

void Store::adopt_outputs(Tensors& outputs, std::byte* arena, int64_t arena_bytes) {
  std::vector<Run> parts;
  for (at::Tensor& output : outputs) {
    auto* start = output.defined() ? static_cast<std::byte*>(output.data_ptr()) : nullptr;
    if (start < arena || start >= arena + arena_bytes) continue;
    parts.push_back({start - arena, static_cast<int64_t>(output.nbytes())});
    // The kernel's tensor ends here, and its loan of the place with it.
    output = tensor_in({{}, output.nbytes(), backend_.adopt(start)}, output.sizes(), output.scalar_type());
  }
  pool_.split(arena, parts);
}

void Store::run(Executor& executor, const std::vector<int64_t>& inputs, const std::vector<int64_t>& outputs,
                Scalars scalars, RunObserver& observer) {
  const Stage& stage = executor.stage();
  if (offloader_ != nullptr) place_inputs(executor, inputs);
  Tensors operands = take_inputs(executor, inputs);
  const int64_t needed = stage.arena_bytes + stage.scratch_bytes + executor.least_cache_bytes();
  make_room(needed);
  auto room = [&] { return limit_ - static_cast<int64_t>(pool_.usage().live) - needed; };
  if (offloader_ != nullptr) offloader_->expect_tables(operands, executor.table_bytes(), room);
  marks_.clear();
  auto* arena = stage.arena_bytes == 0 ? nullptr : static_cast<std::byte*>(pool_.allocate(stage.arena_bytes));
  backend_.note_arena();
  Tensors results = executor.run(std::move(operands), scalars, arena, &observer);
  if (arena != nullptr) adopt_outputs(results, arena, stage.arena_bytes);
  for (size_t index = 0; index < results.size(); ++index) {
    const Binding& binding = executor.plan().outputs[index];
    if (!executor.holds(binding.buffer)) continue;
    if (binding.cast_of < 0) {
      put(outputs.at(index), std::move(results[index]), binding.weight);
      if (const std::optional<int64_t> dim = executor.grown_along(binding.buffer);
          dim && find(outputs[index]).numel() > 0)
        roomy_[outputs[index]] = *dim;
      if (Mark made = executor.take_mark(binding.buffer)) marks_[outputs[index]] = std::move(made);
    } else {
      track(casts_[outputs.at(binding.cast_of)] = std::move(results[index]));
    }
  }
}

}  // namespace meshwright
