#pragma once

#include "kernels/common/table.h"
#include "kernels/cuda/gpu.h"

namespace meshwright {

class CudaTarget final : public Target {
 public:
  CudaTarget(Gpu& gpu, bool tuned);

  c10::Device device() const override { return gpu_.device(); }
  Kernel make_kernel(const KernelSpec& spec) const override;
  std::function<at::Tensor(int64_t key)> make_draw(const RandomPiece& piece) const override;
  void seed(int64_t key) const override { gpu_.seek(key, 0); }
  std::shared_ptr<std::byte> zeros(size_t bytes) const override { return gpu_.zeros(bytes); }

 private:
  Gpu& gpu_;
  KernelTable table_;
};

void add_cuda_attention_kernels(KernelTable& table, Gpu& gpu);
void add_cuda_fused_kernels(KernelTable& table, Gpu& gpu);
void add_cuda_table_row_kernels(KernelTable& table, Gpu& gpu);

}  // namespace meshwright
