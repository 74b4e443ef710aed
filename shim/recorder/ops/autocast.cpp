// Autocast follows CUDA's lists, so that a script computes in the precisions that it was written for.
#include <ATen/autocast_mode.h>

#include "shim/recorder/ops/registration.h"

// PyTorch's lists spell its types without a namespace, and its macros register with `m`.
namespace at::autocast {
namespace {

void register_cudas_lists(torch::Library& m) {
#define LOWER_PRECISION(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define SINGLE_PRECISION(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define SINGLE_PRECISION_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define WIDEST_INPUT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(LOWER_PRECISION)
  AT_FORALL_FP32(SINGLE_PRECISION)
  AT_FORALL_FP32_SET_OPT_DTYPE(SINGLE_PRECISION_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  AT_FORALL_PROMOTE(WIDEST_INPUT)
  // CUDA refuses this one, and the CPU runs it so.
  SINGLE_PRECISION(binary_cross_entropy)
}

}  // namespace
}  // namespace at::autocast

namespace meshwright {

void register_autocast() {
  at::autocast::register_cudas_lists(new_library("aten", c10::DispatchKey::AutocastPrivateUse1));
  new_library("_", c10::DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace meshwright
