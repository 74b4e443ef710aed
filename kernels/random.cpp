#include "kernels/random.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "ir/ops.h"
#include "kernels/cpu/uniform.h"
#include "kernels/families.h"
#include "kernels/gpu/launching.h"
#include "kernels/philox.h"

namespace meshwright {
namespace {

constexpr int64_t kDrawsPerThread = 1 << 15;

// With more digits than the type holds, a uniform draw could round up to 1.
int digits_for(at::ScalarType dtype, bool normal) {
  if (dtype == at::kDouble) return std::numeric_limits<double>::digits;
  if (dtype == at::kHalf && !normal) return std::numeric_limits<at::Half>::digits;
  if (dtype == at::kBFloat16 && !normal) return std::numeric_limits<at::BFloat16>::digits;
  return std::numeric_limits<float>::digits;
}

}  // namespace

RandomPiece::RandomPiece(const Buffer& buffer, Seat seat, Target target, Law law)
    : shape_(buffer.local_shape(seat)),
      dtype_(static_cast<at::ScalarType>(buffer.type.dtype)),
      target_(target),
      normal_(law == Law::kNormal),
      digits_(digits_for(dtype_, normal_)),
      elements_(whole_region(buffer.type.shape), buffer.piece(seat), DType::kUInt8) {
  if (target.gpu == nullptr) return;
  function_ = target.gpu->load(concat("#include \"kernels/gpu/random.cuh\"\nMESHWRIGHT_KERNEL(6) { draw<",
                                      format_name(buffer.type.dtype), ", ", dtype_ == at::kDouble ? "double" : "float",
                                      ", ", index_name(elements_.piece_bytes()), ", ", normal_, ">(words.at); }\n"));
}

at::Tensor RandomPiece::draw(int64_t key) const {
  if (target_.gpu != nullptr) return draw_on_gpu(key);
  return dtype_ == at::kDouble ? draw_here<double>(key) : draw_here<float>(key).to(dtype_);
}

template <class Real>
at::Tensor RandomPiece::draw_here(int64_t key) const {
  at::Tensor result = at::empty(shape_, c10::CppTypeToScalarType<Real>::value);
  Real* out = result.mutable_data_ptr<Real>();
  if constexpr (std::is_same_v<Real, float>) {
    if (!normal_) {
      at::parallel_for(0, result.numel(), kDrawsPerThread, [&](int64_t begin, int64_t end) {
        draw_uniform(key, digits_, elements_, begin, {out + begin, out + end});
      });
      return result;
    }
  }
  elements_.for_each_stretch([&](Run run) {
    draw_elements<Real>(key, digits_, normal_, run.start, run.length,
                        [out](int64_t at, Real value) { out[at] = value; });
    out += run.length;
  });
  return result;
}

at::Tensor RandomPiece::draw_on_gpu(int64_t key) const {
  constexpr int64_t kPerThread = Draws<float>::kCount;
  at::Tensor result = at::empty(shape_, target_.options(dtype_));
  if (result.numel() == 0) return result;
  Gpu& gpu = *target_.gpu;
  const std::array<int64_t, 6> words = {
      word_of(result), result.numel(), word_of(gpu.table(elements_, gpu.stream())), key, digits_, kPerThread};
  gpu.launch(function_, grid_for(parts_of(result.numel(), kPerThread)), words, gpu.stream());
  return result;
}

Kernel random_kernel(const KernelSpec& spec) {
  const auto law = spec.op.name == ops::kUniform ? RandomPiece::Law::kUniform : RandomPiece::Law::kNormal;
  return [&op = spec.op, piece = RandomPiece(spec.output(), spec.seat, spec.target, law)](Tensors&, Scalars scalars) {
    return Tensors{piece.draw(scalar_of(op.args.at(0), scalars).toLong())};
  };
}

}  // namespace meshwright
