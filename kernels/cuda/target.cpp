#include "kernels/cuda/target.h"

#include <ATen/ops/empty.h>

#include "kernels/common/determinism.h"
#include "kernels/common/philox.h"
#include "kernels/common/random.h"
#include "kernels/cuda/launching.h"

namespace meshwright {
namespace {

constexpr int kFirstWithBFloat16 = 80;
constexpr int kFewMultiprocessors = 4;

}  // namespace

CudaTarget::CudaTarget(Gpu& gpu, bool tuned)
    : Target({.tuned = tuned,
              .keeps_channels_last = true,
              .is_asynchronous = true,
              .has_own_memory = true,
              .copies_may_differ = true,
              .has_all_ops_in_16_bits = true,
              .fast_16_bits = gpu.capability() >= kFirstWithBFloat16 ? DType::kBFloat16 : DType::kFloat16,
              .needs_large_ops = gpu.multiprocessors() > kFewMultiprocessors}),
      gpu_(gpu),
      table_(common_kernels()) {
  add_cuda_attention_kernels(table_, gpu);
  add_cuda_fused_kernels(table_, gpu);
  add_cuda_table_row_kernels(table_, gpu);
}

Kernel CudaTarget::make_kernel(const KernelSpec& spec) const {
  Kernel kernel = make_from(table_, spec);
  return is_repeated(spec) ? reproducibly(spec, std::move(kernel)) : kernel;
}

std::function<at::Tensor(int64_t)> CudaTarget::make_draw(const RandomPiece& piece) const {
  const Gpu::Function function = gpu_.load(
      concat("#include \"kernels/cuda/random.cuh\"\nMESHWRIGHT_KERNEL(6) { draw<",
             format_name(static_cast<DType>(piece.dtype)), ", ", piece.dtype == at::kDouble ? "double" : "float", ", ",
             index_name(piece.elements.piece_bytes()), ", ", piece.normal, ">(words.at); }\n"));
  return [this, piece, function](int64_t key) {
    constexpr int64_t kPerThread = Draws<float>::kCount;
    at::Tensor result = at::empty(piece.shape, options(piece.dtype));
    if (result.numel() == 0) return result;
    const std::array<int64_t, 6> words = {
        word_of(result), result.numel(), word_of(gpu_.table(piece.elements, gpu_.stream())), key,
        piece.digits,    kPerThread};
    gpu_.launch(function, grid_for(parts_of(result.numel(), kPerThread)), words, gpu_.stream());
    return result;
  };
}

}  // namespace meshwright
