#include "kernels/cpu/aten_matmul.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>

#include "kernels/common/allocator.h"

namespace meshwright {
namespace {

class AtenMatmul final : public Primitive {
 public:
  AtenMatmul(Array a, Array b, bool bias) : a_(std::move(a)), b_(std::move(b)), shape_(a_.shape), bias_(bias) {
    shape_.back() = b_.shape.back();
  }

  size_t scratch_bytes() const override { return 0; }

  void run(std::span<const void* const> inputs, void* result, std::byte*) const override {
    const Steering into_scratch;
    auto input = [&](size_t index, const Array& array) {
      return at::from_blob(const_cast<void*>(inputs[index]), array.shape, array.strides, at::kFloat);
    };
    at::Tensor out = at::from_blob(result, shape_, at::kFloat);
    if (bias_) {
      at::addmm_out(out, input(2, {{shape_.back()}, {1}}), input(0, a_), input(1, b_));
    } else if (out.dim() == 3) {
      at::bmm_out(out, input(0, a_), input(1, b_));
    } else {
      at::mm_out(out, input(0, a_), input(1, b_));
    }
  }

 private:
  Array a_;
  Array b_;
  Shape shape_;
  bool bias_;
};

}  // namespace

std::shared_ptr<const Primitive> aten_matmul(const Array& a, const Array& b, bool bias) {
  return std::make_shared<AtenMatmul>(a, b, bias);
}

}  // namespace meshwright
