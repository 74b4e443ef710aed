#pragma once

#include <c10/core/Allocator.h>

#include "kernels/pool.h"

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

// While it lives, a GPU's allocator refuses this thread any larger block of scratch memory.
class ScratchBound {
 public:
  explicit ScratchBound(size_t bytes);
  ScratchBound(const ScratchBound&) = delete;
  ScratchBound& operator=(const ScratchBound&) = delete;
  ~ScratchBound();

  static size_t current();

 private:
  size_t outer_;
};

}  // namespace meshwright
