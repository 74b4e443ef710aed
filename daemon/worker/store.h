#pragma once

#include <unordered_map>

#include "daemon/worker/backend.h"
#include "daemon/worker/executor.h"
#include "daemon/worker/saver.h"

namespace meshwright {

// A rank's pieces of the script's values, and the arena in which it runs plans on them. Both come from one pool.
//
// A run borrows its arena as one block. The outputs that lie in it stay where they are, and the rest goes back. If they
// are still held when another run needs the room, they are slid out of its way.
class Store {
 public:
  Store(Backend& backend, Saver& saver) : backend_(backend), pool_(backend.pool()), saver_(saver) {}

  void set_limit(int64_t bytes);
  // An unfilled tensor, for `put`.
  at::Tensor allocate(const TensorType& type);
  void put(int64_t handle, at::Tensor tensor, bool weight = false) { values_[handle] = {std::move(tensor), weight}; }
  // In host memory.
  at::Tensor download(int64_t handle);
  // In the device's memory, where it stays until the saver has been asked for it.
  std::span<const std::byte> bytes_of(int64_t handle);
  void release(int64_t handle);
  int64_t weight_bytes() const;

  void run(Executor& executor, const std::vector<int64_t>& inputs, const std::vector<int64_t>& outputs, Scalars scalars,
           Onlooker& onlooker);
  // Gives the system all the memory that it can.
  void shrink();

 private:
  struct Held {
    at::Tensor tensor;
    bool weight = false;
    at::Tensor cast;  // As Binding::cast_of explains.
    Mark made;        // If it was complete before the end of its run, and has not moved since.
  };

  Held& find(int64_t handle);
  // The tensors in `also` may move as the values do.
  void make_room(int64_t bytes, const Tensors& also = {});
  Tensors take_inputs(const Executor& executor, const std::vector<int64_t>& handles);
  void adopt_outputs(Tensors& outputs, std::byte* arena, int64_t arena_bytes);

  Backend& backend_;
  Pool& pool_;
  Saver& saver_;
  int64_t limit_ = INT64_MAX;
  std::unordered_map<int64_t, Held> values_;
};

}  // namespace meshwright
