#include "kernels/common/kernel.h"

#include "base/overloaded.h"
#include "kernels/common/allocator.h"

namespace meshwright {

at::Scalar scalar_of(const Arg& arg, Scalars scalars) {
  const Overloaded convert{
      [](bool flag) { return at::Scalar(flag); },
      [](int64_t whole) { return at::Scalar(whole); },
      [](double real) { return at::Scalar(real); },
      [](std::complex<double> number) { return at::Scalar(c10::complex<double>(number)); },
      [](const auto&) -> at::Scalar { fail("an argument is not a number"); },
  };
  const auto* input = std::get_if<ScalarInput>(&arg);
  return input == nullptr ? std::visit(convert, arg) : std::visit(convert, scalars[input->slot]);
}

at::Tensor row_major(const at::Tensor& tensor) {
  const Steering into_scratch;
  return tensor.contiguous();
}

at::Tensor writable(at::Tensor&& tensor) {
  const bool sole = tensor.use_count() == 1 && tensor.storage().unique() && tensor.is_non_overlapping_and_dense();
  return sole ? std::move(tensor) : tensor.clone();
}

}  // namespace meshwright
