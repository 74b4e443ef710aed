#pragma once

#include <map>
#include <unordered_map>

#include "kernels/common/pool.h"
#include "kernels/cuda/device/compiler.h"
#include "kernels/cuda/gpu.h"

namespace meshwright {

// Takes over one GPU for the process: ATen then runs on one stream of it, and has all its memory there from one pool.
// There can be only one, and only the thread that made it may use it.
class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int index);

  Pool& pool() { return pool_; }

  c10::Device device() const override { return device_; }
  int capability() const override { return capability_; }
  int multiprocessors() const override { return multiprocessors_; }
  Queue stream() const override { return stream_; }
  Function load(const std::string& source) override;
  void launch(Function function, Grid grid, std::span<const int64_t> words, Queue stream) override;
  const int64_t* table(const Slice& slice, Queue stream) override;
  void seek(int64_t key, int64_t offset) override;
  std::shared_ptr<std::byte> zeros(size_t bytes) override;

  // Frees the tables if they have grown many. It may wait for every stream, so call it only between runs.
  void trim_tables();

 private:
  c10::Device device_;
  int capability_;
  int multiprocessors_;
  Queue stream_;
  Pool& pool_;
  KernelCompiler compiler_;
  std::unordered_map<std::string, Function> functions_;

  std::map<Queue, std::map<std::vector<int64_t>, const int64_t*>> tables_;
  std::vector<std::shared_ptr<std::byte>> slabs_;  // They hold the tables.
  std::span<std::byte> unused_;                    // Of the last.
};

}  // namespace meshwright
