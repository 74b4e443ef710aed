#include "shim/recorder/ops/registration.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "ir/graph.h"
#include "shim/recorder/device/runtime.h"
#include "shim/recorder/ops/record_op.h"

namespace meshwright {
namespace {

using c10::DispatchKey;

// PyTorch builds these from allocation, views, copies and random fills, which the recorder understands better than it
// would the ops themselves.
const std::set<std::string, std::less<>> kDecomposed = {"_chunk_cat",
                                                        "_conj",
                                                        "_convolution",
                                                        "_fw_primal",
                                                        "_index_put_impl",
                                                        "_is_all_true",
                                                        "_is_any_true",
                                                        "_lazy_clone",
                                                        "_make_dual",
                                                        "_native_batch_norm_legit_functional",
                                                        "_native_batch_norm_legit_no_training",
                                                        "_neg_view",
                                                        "_new_zeros_with_same_feature_meta",
                                                        "_pack_padded_sequence",
                                                        "_pin_memory",
                                                        "_reshape_copy",
                                                        "_scaled_mm",
                                                        "_scaled_mm_v2",
                                                        "_stack",
                                                        "_to_copy",
                                                        "_unsafe_index",
                                                        "_unsafe_index_put",
                                                        "_unsafe_masked_index",
                                                        "_unsafe_masked_index_put_accumulate",
                                                        "_unsafe_view",
                                                        "as_strided_scatter",
                                                        "bartlett_window",
                                                        "bernoulli",
                                                        "blackman_window",
                                                        "block_diag",
                                                        "clone",
                                                        "constant_pad_nd",
                                                        "conv_tbc",
                                                        "copy",
                                                        "count_nonzero",
                                                        "diag_embed",
                                                        "diagonal_backward",
                                                        "diagonal_scatter",
                                                        "dist",
                                                        "embedding_renorm",
                                                        "empty",
                                                        "empty_like",
                                                        "empty_permuted",
                                                        "empty_strided",
                                                        "fill",
                                                        "full",
                                                        "full_like",
                                                        "hamming_window",
                                                        "hann_window",
                                                        "index_put",
                                                        "lift",
                                                        "lift_fresh",
                                                        "linalg_pinv",
                                                        "masked_scatter",
                                                        "masked_scatter_backward",
                                                        "new_empty",
                                                        "new_empty_strided",
                                                        "new_full",
                                                        "new_ones",
                                                        "new_zeros",
                                                        "norm",
                                                        "normal",
                                                        "normal_functional",
                                                        "ones",
                                                        "ones_like",
                                                        "pixel_shuffle",
                                                        "pixel_unshuffle",
                                                        "rand",
                                                        "rand_like",
                                                        "randint",
                                                        "randint_like",
                                                        "randn",
                                                        "randn_like",
                                                        "repeat",
                                                        "resize",
                                                        "resize_as",
                                                        "rot90",
                                                        "scalar_tensor",
                                                        "select_backward",
                                                        "select_scatter",
                                                        "set",
                                                        "shallow_copy_data",
                                                        "slice_backward",
                                                        "slice_scatter",
                                                        "stack",
                                                        "uniform",
                                                        "unsafe_split",
                                                        "unsafe_split_with_sizes",
                                                        "zero",
                                                        "zeros",
                                                        "zeros_like"};

bool has_explicit_composite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
}

bool is_about_metadata(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  auto is_view = [](const c10::Argument& result) { return result.alias_info() && !result.alias_info()->isWrite(); };
  auto is_tensor = [](const c10::Argument& result) { return result.type()->str().starts_with("Tensor"); };
  return op.hasTag(at::Tag::inplace_view) || op.hasTag(at::Tag::view_copy) ||
         std::ranges::any_of(schema.returns(), is_view) ||
         (!schema.is_mutable() && std::ranges::none_of(schema.returns(), is_tensor));
}

}  // namespace

torch::Library& new_library(const char* name_space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

bool is_recorded(const c10::OperatorHandle& op) {
  if (op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
    return op.hasKernelForDispatchKey(DispatchKey::CPU);
  }
  if (!has_explicit_composite(op)) return true;
  const OpName name(op.operator_name().name);
  const std::string_view family = name.family().substr(name.text().find("::") + 2);
  // Optimizers' _foreach_ ops become one op for each weight, and so one sharding choice for each.
  return !is_about_metadata(op) && !family.starts_with("_foreach_") && !kDecomposed.contains(family);
}

void register_device() {
  register_runtime();
  register_autocast();
  torch::Library& kernels = new_library("aten", DispatchKey::PrivateUse1);
  torch::Library& autograd = new_library("aten", DispatchKey::AutogradPrivateUse1);
  register_memory_ops(kernels);
  register_random_ops(kernels);
  register_selections(kernels);
  register_decompositions(kernels);
  register_recurrent_layers(kernels, autograd);
  register_ragged_ops(kernels, autograd);
  register_sparse_ops(kernels, autograd);
  register_attention(kernels, autograd);

  // A fallback comes after composite kernels, so the ops that have one must be claimed by name.
  new_library("_", DispatchKey::PrivateUse1).fallback(torch::CppFunction::makeFromBoxedFunction<record_op>());
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::PrivateUse1)) continue;
    const bool composite =
        has_explicit_composite(*op) || op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
    if (composite && is_recorded(*op)) {
      kernels.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<record_op>());
    }
  }
}

}  // namespace meshwright
