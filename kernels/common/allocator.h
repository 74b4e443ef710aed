#pragma once

#include <c10/core/Allocator.h>

#include <optional>
#include "kernels/common/pool.h"

namespace meshwright {

// Makes ATen take its CPU memory, for results and for its kernels' scratch, from one pool, and returns that pool.
// It lasts as long as the process, as libtorch's own statics may hold tensors.
Pool& install_allocator();

// Takes over a block of that pool.
c10::DataPtr adopt(void* block);

// Memory that a plan has set aside for one result.
struct Place {
  void* address = nullptr;
  size_t bytes = 0;
  bool taken = false;
};

// While it lives, ATen's allocations on this thread get the first free place of just their size. In this way a kernel
// that makes its own result makes it where the plan wants it. Without places, it hides those of an outer one.
class Steering {
 public:
  explicit Steering(std::span<Place> places = {});
  Steering(const Steering&) = delete;
  Steering& operator=(const Steering&) = delete;
  ~Steering();

 private:
  std::span<Place> outer_;
};

// For allocators: the place for so many bytes or null, and whether a block that is freed was such a place.
void* take_place(size_t bytes);
bool return_place(void* block);

// The most that cuDNN may take for one call, unless an operand is larger.
constexpr int64_t kLargestWorkspace = int64_t{512} << 20;

// While it lives, cuDNN is choosing an algorithm on this thread. A GPU's allocator then refuses a workspace with the
// one error on which ATen passes on to the next.
class WorkspaceBound {
 public:
  // Unless it `yields`, a full pool is no reason to pass on, as another rank's might not be full.
  WorkspaceBound(size_t bytes, bool yields);
  WorkspaceBound(const WorkspaceBound&) = delete;
  WorkspaceBound& operator=(const WorkspaceBound&) = delete;
  ~WorkspaceBound();

  // For that allocator, within such a bound or not.
  static void* allocate(Pool& pool, size_t bytes);

  // Why the pool last had no room.
  std::optional<OutOfMemory> shortage;

 private:
  size_t bytes_;
  bool yields_;
};

}  // namespace meshwright
