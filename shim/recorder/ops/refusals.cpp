#include "shim/recorder/ops/refusals.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/definition.h"
#include "shim/recorder/ops/registration.h"

namespace meshwright {
namespace {

using c10::DispatchKey;

struct RefusedKind {
  const char* name;
  const char* alternative;
};

constexpr RefusedKind kSparseKind{
    "sparse",
    "Use a dense one (.to_dense()), or keep this part on the CPU. Only the gradients of "
    "nn.Embedding and nn.EmbeddingBag may be sparse, with what an optimizer does to them."};
constexpr RefusedKind kQuantizedKind{"quantized",
                                     "Use .dequantize() or torch.fake_quantize_per_tensor_affine, and quantize on the "
                                     "CPU."};
constexpr RefusedKind kNestedKind{"nested", "Use .to_padded_tensor() and a mask, or keep this part on the CPU."};
constexpr RefusedKind kMkldnnKind{"mkldnn", "Use a dense one. The workers choose their own kernels."};

void refuse(const RefusedKind& kind, std::string_view op) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "The mesh device has no ", kind.name, " tensors such as ", op, " needs here. ",
                              kind.alternative);
}

template <const RefusedKind& kind>
void refuse_kind(const c10::OperatorHandle& op, torch::jit::Stack*) {
  refuse(kind, op.operator_name().name);
}

template <const RefusedKind& kind>
void refuse_ops(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) library.impl(name, torch::CppFunction::makeFromBoxedFunction<refuse_kind<kind>>());
}

template <const RefusedKind& kind>
void refuse_key(DispatchKey key) {
  new_library("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<refuse_kind<kind>>());
  // These have composite kernels, which come before a fallback and would fail in their own words.
  torch::Library& composites = new_library("aten", key);
  refuse_ops<kind>(composites, {"empty_like"});
  if (key != DispatchKey::SparsePrivateUse1) refuse_ops<kind>(composites, {"copy_", "clone"});
}

// These build their result without calling any op on it, so it would be refused only at its first use.
void refuse_compressed_factories(torch::Library& kernels) {
  torch::Library& sparse = new_library("aten", DispatchKey::SparseCsrPrivateUse1);
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!definition_of(op.name).has(Trait::kMakesCompressedSparse)) continue;
    for (torch::Library* library : {&kernels, &sparse}) refuse_ops<kSparseKind>(*library, {c10::toString(op).c_str()});
  }
}

}  // namespace

void refuse_sparse(const char* op) { refuse(kSparseKind, op); }

void check_layout(c10::Layout layout) {
  const RefusedKind& kind = layout == c10::kMkldnn ? kMkldnnKind : (layout == c10::kJagged ? kNestedKind : kSparseKind);
  TORCH_CHECK_NOT_IMPLEMENTED(layout == c10::kStrided, "The mesh device has no ", kind.name, " tensors. ",
                              kind.alternative);
}

void register_refusals(torch::Library& kernels) {
  refuse_key<kSparseKind>(DispatchKey::SparsePrivateUse1);
  refuse_key<kSparseKind>(DispatchKey::SparseCsrPrivateUse1);
  refuse_key<kQuantizedKind>(DispatchKey::QuantizedPrivateUse1);
  refuse_key<kNestedKind>(DispatchKey::NestedTensorPrivateUse1);
  refuse_compressed_factories(kernels);

  refuse_ops<kSparseKind>(kernels, {"_to_sparse", "_to_sparse.sparse_dim", "_to_sparse_csr", "_to_sparse_csc",
                                    "_to_sparse_bsr", "_to_sparse_bsc", "_to_sparse_semi_structured", "_spdiags"});
  refuse_ops<kQuantizedKind>(
      kernels,
      {"quantize_per_tensor", "quantize_per_tensor.tensor_qparams", "quantize_per_tensor.tensors",
       "quantize_per_tensor_dynamic", "quantize_per_channel", "_make_per_tensor_quantized_tensor",
       "_make_per_channel_quantized_tensor", "_empty_affine_quantized", "_empty_per_channel_affine_quantized"});
  refuse_ops<kNestedKind>(kernels, {"_nested_tensor_from_tensor_list", "_nested_tensor_from_mask",
                                    "_nested_from_padded", "_nested_view_from_buffer"});
  refuse_ops<kMkldnnKind>(kernels, {"to_mkldnn"});
}

}  // namespace meshwright
