#pragma once

#include "kernels/common/table.h"

namespace meshwright {

class CpuTarget final : public Target {
 public:
  explicit CpuTarget(bool tuned);

  c10::Device device() const override { return c10::kCPU; }
  Kernel make_kernel(const KernelSpec& spec) const override;
  std::function<at::Tensor(int64_t key)> make_draw(const RandomPiece& piece) const override;
  void seed(int64_t key) const override;
  // They take no memory until they are written.
  std::shared_ptr<std::byte> zeros(size_t bytes) const override;

 private:
  KernelTable table_;
};

void add_cpu_attention_kernels(KernelTable& table);
void add_cpu_fused_kernels(KernelTable& table);
void add_cpu_product_kernels(KernelTable& table);
void add_cpu_table_row_kernels(KernelTable& table);

}  // namespace meshwright
