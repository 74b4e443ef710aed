#pragma once

#include <unordered_map>

#include "worker/backend.h"
#include "worker/executor.h"
#include "worker/saver.h"

namespace meshwright {

// A rank's pieces of the script's values, and the arena in which it runs plans on them. Both come from one pool.
//
// A run borrows its arena as one block. The outputs that lie in it stay where they are, and the rest goes back. If they
// are still held when another run needs the room, they are slid out of its way.
//
// A value that a plan appends to keeps room to grow, until it is needed dense or the room is needed.
//
// With an offloader, each input goes to the tier in which its plan wants it, and the values that were used longest ago
// leave the device when it has no room.
class Store {
 public:
  // `expected_limit` holds for what is offloaded until the pool has a limit.
  Store(Backend& backend, Saver& saver, Offloader* offloader, int64_t expected_limit);

  void set_limit(int64_t bytes);
  // An unfilled tensor, for `put`. A large one may be offloaded from the start.
  at::Tensor allocate(const TensorType& type);
  bool is_offloaded(const at::Tensor& tensor) const { return offloader_ != nullptr && offloader_->holds(tensor); }
  // Host memory for the bytes of such a tensor, to be copied into it unless it is that tensor.
  at::Tensor staging_for(const at::Tensor& tensor);
  // Some more of that memory has been written.
  void note_progress(const at::Tensor& tensor) const;
  // On the device, for as long as it lives, in room that a plan has left.
  at::Tensor allocate_cache(const TensorType& type);
  void put(int64_t handle, at::Tensor tensor, bool weight = false);
  const at::Tensor& find(int64_t handle) const;
  // Some of its bytes, in host memory.
  at::Tensor download(int64_t handle, int64_t offset, int64_t bytes);
  // Makes a lazy table in full. Other values may move for that.
  void settle(int64_t handle);
  // Null unless memory.offload is set.
  Offloader* offloader() const { return offloader_; }
  void make_room(int64_t bytes);
  // In the device's memory or in the tiers, where it stays until the saver has been asked for it. A lazy table has
  // nothing there.
  std::span<const std::byte> bytes_of(int64_t handle);
  void release(int64_t handle);
  int64_t weight_bytes() const;

  void run(Executor& executor, const std::vector<int64_t>& inputs, const std::vector<int64_t>& outputs, Scalars scalars,
           RunObserver& observer);
  // Gives the system all the memory that it can.
  void shrink();

 private:
  void erase(int64_t handle);
  // It may be slid from now on, for as long as it lives.
  const at::Tensor& track(const at::Tensor& tensor);
  at::Tensor allocate_on_device(const TensorType& type);
  void offload(int64_t handle);
  void fetch(int64_t handle);
  void evict_while(const std::function<bool()>& lacks_room);
  void place_inputs(const Executor& executor, const std::vector<int64_t>& handles);
  const at::Tensor& dense(int64_t handle);
  at::Tensor with_room(int64_t handle, const Executor::Growth& growth);
  Tensors take_inputs(const Executor& executor, const std::vector<int64_t>& handles);
  void adopt_outputs(Tensors& outputs, std::byte* arena, int64_t arena_bytes);

  Backend& backend_;
  Pool& pool_;
  Saver& saver_;
  Offloader* offloader_;
  int64_t limit_;
  int64_t uses_ = 0;
  std::unordered_map<int64_t, int64_t> last_used_;  // For the values on the device, if there is an offloader.
  // By handle. A script may hold any number of values, so no run looks at them all.
  std::unordered_map<int64_t, at::Tensor> values_;
  std::unordered_map<int64_t, int64_t> weight_bytes_;
  std::unordered_map<int64_t, int64_t> roomy_;     // The dimension along which each may grow.
  std::unordered_map<int64_t, at::Tensor> casts_;  // As Binding::cast_of explains.
  std::unordered_map<int64_t, Mark>
      marks_;  // Of the last run's values that were complete before its end, until a slide.
  std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;  // By address. Some have gone.
};

}  // namespace meshwright
