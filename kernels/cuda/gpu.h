#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <span>
#include <string>

#include "ir/region.h"

namespace meshwright {

// All that kernels need of a GPU besides ATen. What stands on it needs no CUDA to be built or checked.
class Gpu {
 public:
  using Function = void*;
  using Queue = void*;  // A stream.
  struct Grid {
    int64_t blocks_x = 1;
    int64_t blocks_y = 1;
    int64_t threads_x = 1;
    int64_t threads_y = 1;
  };

  virtual ~Gpu() = default;

  virtual c10::Device device() const = 0;
  // 9.0 is 90.
  virtual int capability() const = 0;
  virtual int multiprocessors() const = 0;
  // The one that ATen's ops use.
  virtual Queue stream() const = 0;

  // The MESHWRIGHT_KERNEL in `source`, which may include the .cuh files here. It is compiled only once.
  virtual Function load(const std::string& source) = 0;
  // The kernel must take just so many words.
  virtual void launch(Function function, Grid grid, std::span<const int64_t> words, Queue stream) = 0;
  // A copy of the slice's table, for the next launch on that stream.
  virtual const int64_t* table(const Slice& slice, Queue stream) = 0;
  // Sets the generator of ATen's own random kernels.
  virtual void seek(int64_t key, int64_t offset) = 0;
  // Outside the pool.
  virtual std::shared_ptr<std::byte> zeros(size_t bytes) = 0;
};

}  // namespace meshwright
