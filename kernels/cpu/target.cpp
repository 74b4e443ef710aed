#include "kernels/cpu/target.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include "kernels/common/aten_convolution.h"
#include "kernels/common/philox.h"
#include "kernels/common/random.h"
#include "kernels/cpu/one_thread.h"
#include "kernels/cpu/uniform.h"
#include "ops/convolutions.h"

namespace meshwright {
namespace {

constexpr int64_t kDrawsPerThread = 1 << 15;

bool is_tiny(const KernelSpec& spec) {
  constexpr int64_t kMostElements = 1 << 13;
  int64_t elements = 0;
  for (const auto* operands : {&spec.op.inputs, &spec.op.outputs}) {
    for (const BufferId id : *operands)
      elements += id == kNoValue ? 0 : product(spec.buffers[id].local_shape(spec.seat));
  }
  return elements <= kMostElements;
}

template <class Real>
at::Tensor draw_reals(const RandomPiece& piece, int64_t key) {
  at::Tensor result = at::empty(piece.shape, c10::CppTypeToScalarType<Real>::value);
  Real* out = result.mutable_data_ptr<Real>();
  if constexpr (std::is_same_v<Real, float>) {
    if (!piece.normal) {
      at::parallel_for(0, result.numel(), kDrawsPerThread, [&](int64_t begin, int64_t end) {
        draw_uniform(key, piece.digits, piece.elements, begin, {out + begin, out + end});
      });
      return result;
    }
  }
  piece.elements.for_each_stretch([&](Run run) {
    draw_elements<Real>(key, piece.digits, piece.normal, run.start, run.length,
                        [out](int64_t at, Real value) { out[at] = value; });
    out += run.length;
  });
  return result;
}

}  // namespace

CpuTarget::CpuTarget(bool tuned)
    : Target({.tuned = tuned, .keeps_channels_last = tuned, .folds_constants = tuned}), table_(common_kernels()) {
  add_cpu_attention_kernels(table_);
  if (tuned) {
    add_cpu_fused_kernels(table_);
    add_cpu_product_kernels(table_);
    add_cpu_table_row_kernels(table_);
    return;
  }
  for (const char* name : {ops::Convolution::kForward, ops::Convolution::kInputGrad, ops::Convolution::kWeightGrad})
    table_[name] = [](const KernelSpec& spec) { return plain_convolution_kernel(spec, Operands::kRowMajor); };
}

// Some of ATen's ops wake all threads for any size. Those then spin for milliseconds, on cores that the script needs.
Kernel CpuTarget::make_kernel(const KernelSpec& spec) const {
  Kernel kernel = make_from(table_, spec);
  if (!is_aten(spec.op.name) || !is_tiny(spec)) return kernel;
  return [kernel = std::move(kernel)](Tensors& inputs, Scalars scalars) {
    const OneThread alone;
    return kernel(inputs, scalars);
  };
}

std::function<at::Tensor(int64_t)> CpuTarget::make_draw(const RandomPiece& piece) const {
  return [piece](int64_t key) {
    return piece.dtype == at::kDouble ? draw_reals<double>(piece, key) : draw_reals<float>(piece, key).to(piece.dtype);
  };
}

void CpuTarget::seed(int64_t key) const { at::Generator(at::detail::getDefaultCPUGenerator()).set_current_seed(key); }

std::shared_ptr<std::byte> CpuTarget::zeros(size_t bytes) const {
  bytes = std::max<size_t>(bytes, 1);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(start != MAP_FAILED, "the system has no ", bytes >> 20, " MiB for an op's operand");
  return {static_cast<std::byte*>(start), [bytes](std::byte* memory) { munmap(memory, bytes); }};
}

}  // namespace meshwright
