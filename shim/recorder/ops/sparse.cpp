#include "shim/recorder/ops/sparse.h"

#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_coalesced_native.h>
#include <ATen/ops/_indices_native.h>
#include <ATen/ops/_nnz_native.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors_native.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/_values_native.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dense_dim_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/indices_native.h>
#include <ATen/ops/is_coalesced_native.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/sparse_dim_native.h>
#include <ATen/ops/values_native.h>
#include <ATen/ops/zeros.h>

#include "ops/indexing.h"
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/ops/record_op.h"
#include "shim/recorder/ops/refusals.h"
#include "shim/recorder/ops/registration.h"

namespace meshwright {
namespace {

using at::Tensor;
using std::optional;

at::SparseTensorImpl& parts_of(const Tensor& list) {
  return *static_cast<at::SparseTensorImpl*>(list.unsafeGetTensorImpl());
}
Tensor ids_in(const Tensor& list) { return parts_of(list).indices().select(0, 0); }
Tensor values_in(const Tensor& list) { return parts_of(list).values(); }

Tensor as_matrix(const Tensor& rows) { return rows.dim() == 1 ? rows.unsqueeze(1) : rows.flatten(1); }

std::vector<int64_t> with_rows(at::IntArrayRef sizes, int64_t rows) {
  std::vector<int64_t> changed = sizes.vec();
  changed.at(0) = rows;
  return changed;
}

void require_row_list(const Tensor& tensor, const char* op) {
  if (!tensor.is_sparse() || tensor.sparse_dim() != 1) refuse_sparse(op);
  TORCH_CHECK(tensor.is_privateuseone(), "Expected all tensors to be on the same device, but ", op, " got one on ",
              tensor.device(), " and others on mesh:0");
}

Tensor empty_list(int64_t sparse_dims, int64_t dense_dims, at::IntArrayRef sizes, optional<at::ScalarType> dtype,
                  optional<at::Layout> layout, optional<at::Device> device, optional<bool> pinned) {
  if (sparse_dims != 1) refuse_sparse("aten::sparse_coo_tensor");
  return at::native::new_with_dims_sparse(sparse_dims, dense_dims, sizes, dtype, layout, device, pinned);
}

Tensor list_from(int64_t sparse_dims, int64_t dense_dims, c10::SymIntArrayRef sizes, const Tensor& indices,
                 const Tensor& values, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                 optional<at::Device> device, optional<bool> pinned, optional<bool> is_coalesced) {
  if (sparse_dims != 1) refuse_sparse("aten::sparse_coo_tensor");
  return at::native::new_with_dims_and_tensor_sparse_symint(sparse_dims, dense_dims, sizes, indices, values, dtype,
                                                            layout, device, pinned, is_coalesced);
}

Tensor list_of(const Tensor& ids, const Tensor& values, at::IntArrayRef sizes, bool is_coalesced) {
  const Tensor list =
      empty_list(1, std::ssize(sizes) - 1, sizes, values.scalar_type(), at::kSparse, values.device(), {});
  parts_of(list).set_indices_and_values_unsafe(ids.unsqueeze(0), values);
  parts_of(list).set_coalesced(is_coalesced);
  return list;
}

Tensor with_values(const Tensor& list, const Tensor& values) {
  return list_of(ids_in(list).clone(), values, list.sizes(), list.is_coalesced());
}

Tensor& become(Tensor& self, const Tensor& list) {
  Recorder::get().note_rebinding(parts_of(self).indices(), parts_of(list).indices());
  const Tensor values = values_in(list).to(self.scalar_type());
  Recorder::get().note_rebinding(values_in(self), values);
  parts_of(self).raw_resize_(1, list.dim() - 1, list.sizes());
  parts_of(self).set_indices_and_values_unsafe(parts_of(list).indices(), values);
  parts_of(self).set_coalesced(list.is_coalesced());
  return self;
}

Tensor with_rows_added(const Tensor& table, const Tensor& ids, const Tensor& rows) {
  static const c10::OperatorHandle add = find_op(ops::AddListedRows::kName);
  if (rows.numel() == 0 || table.numel() == 0) return table.clone();
  return record(add, {as_matrix(table), ids, as_matrix(rows.to(table.scalar_type()))}).view(table.sizes());
}

Tensor coalesce_list(const Tensor& self) {
  static const c10::OperatorHandle distinct = find_op(ops::Distinct::kName);
  if (self._nnz() == 0) return self.clone()._coalesced_(true);
  torch::jit::Stack results = {ids_in(self), self.size(0)};
  record_op(distinct, &results);
  const Tensor& ids = results[0].toTensor();
  const Tensor zeros = at::zeros(with_rows(self.sizes(), ids.numel()), values_in(self).options());
  return list_of(ids, with_rows_added(zeros, results[1].toTensor(), values_in(self)), self.sizes(), true);
}

// Two lists are joined, and coalesced only once they would outgrow the table.
Tensor add_list(const Tensor& self, const Tensor& other, const at::Scalar& alpha) {
  TORCH_CHECK(other.is_sparse() || !self.is_sparse(),
              "add(sparse, dense) is not supported. Use add(dense, sparse) instead.");
  require_row_list(other, "aten::add");
  TORCH_CHECK(self.is_privateuseone(), "add: expected 'self' to be on mesh:0 as 'other' is, but it is on ",
              self.device());
  TORCH_CHECK(self.sizes() == other.sizes(), "add: expected 'self' and 'other' to have the same size, but got ",
              self.sizes(), " and ", other.sizes());
  const at::ScalarType dtype = c10::promoteTypes(self.scalar_type(), other.scalar_type());
  const Tensor terms = alpha.equal(1) ? values_in(other) : values_in(other).to(dtype).mul(alpha);
  if (!self.is_sparse()) return with_rows_added(self.to(dtype), ids_in(other), terms);
  const Tensor joined =
      list_of(at::cat({ids_in(self), ids_in(other)}), at::cat({values_in(self), terms}), self.sizes(), false);
  return joined._nnz() > self.size(0) ? coalesce_list(joined) : joined;
}

Tensor& add_list_in_place(Tensor& self, const Tensor& other, const at::Scalar& alpha) {
  TORCH_CHECK(c10::canCast(other.scalar_type(), self.scalar_type()), "Can't convert result type ", other.scalar_type(),
              " to output ", self.scalar_type(), " in add operation");
  const Tensor sum = add_list(self, other, alpha);
  return self.is_sparse() ? become(self, sum) : self.copy_(sum);
}

const Tensor& number_for(const Tensor& list, const Tensor& number, const char* op) {
  require_row_list(list, op);
  if (number.is_sparse() || number.dim() > 0) refuse_sparse(op);
  return number;
}

Tensor multiply_list(const Tensor& self, const Tensor& other) {
  if (!self.is_sparse()) return multiply_list(other, self);
  return with_values(self, values_in(self).mul(number_for(self, other, "aten::mul")));
}

Tensor take_by_list(const Tensor& self, const Tensor& mask) {
  static const c10::OperatorHandle take = find_op(ops::TakeListedRows::kName);
  require_row_list(mask, "aten::sparse_mask");
  if (self.is_sparse()) refuse_sparse("aten::sparse_mask");
  TORCH_CHECK(self.sizes() == mask.sizes(), "sparse_mask(): operands have incompatible sizes; self has size ",
              self.sizes(), " but mask has size ", mask.sizes());
  const std::vector<int64_t> sizes = with_rows(self.sizes(), mask._nnz());
  if (c10::multiply_integers(sizes) == 0) return with_values(mask, self.new_empty(sizes));
  return with_values(mask, record(take, {as_matrix(self), ids_in(mask)}).view(sizes));
}

// A gap's values are zeros after coalescing, and so change only the norms of negative orders.
Tensor norm_of_list(const Tensor& self, const at::Scalar& order, at::OptionalIntArrayRef dims, bool keeps_dims,
                    optional<at::ScalarType> dtype) {
  if (order.toDouble() < 0 || (dims && !dims->empty()) || keeps_dims) refuse_sparse("aten::linalg_vector_norm");
  return at::linalg_vector_norm(values_in(self.coalesce()), order, {}, false, dtype);
}

Tensor convert_list(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                    optional<at::Device> device, optional<bool> pinned, bool, optional<at::MemoryFormat> format) {
  if (device && device->type() != self.device().type() && is_row_list(self)) drop_gaps(self);
  return at::native::_to_copy(self, dtype, layout, device, pinned, false, format);
}

Tensor& copy_list(Tensor& self, const Tensor& source, bool) {
  if (!self.is_sparse() || !source.is_sparse() || self.sparse_dim() != 1) refuse_sparse("aten::copy_");
  const Tensor copy = source.to(self.options(), /*non_blocking=*/false, /*copy=*/true);
  return is_row_list(self) ? become(self, copy) : self.copy_(copy);
}

Tensor rows_gradient(const Tensor& gradient, const Tensor& indices, int64_t rows, int64_t padding, bool by_frequency) {
  TORCH_CHECK(!by_frequency, "embedding_backward: scale_grad_by_freq not supported with sparse gradients");
  Tensor ids = indices.reshape(-1).to(at::kLong);
  Tensor values = gradient.reshape({ids.numel(), gradient.size(-1)});
  if (padding >= 0) {
    const Tensor is_padding = ids.eq(padding);
    values = values.masked_fill(is_padding.unsqueeze(1), 0);
    ids = ids.masked_fill(is_padding, rows);
  }
  return at::_sparse_coo_tensor_unsafe(ids.unsqueeze(0), values, {rows, gradient.size(-1)});
}

Tensor describe_taken(const Tensor& table, const Tensor& ids) { return table.new_empty({ids.numel(), table.size(1)}); }

Tensor describe_added(const Tensor& table, const Tensor&, const Tensor&) { return table.new_empty(table.sizes()); }

std::tuple<Tensor, Tensor> describe_distinct(const Tensor& ids, int64_t rows) {
  return {ids.new_empty({std::min(ids.numel(), rows)}), ids.new_empty(ids.sizes())};
}

void register_arithmetic(torch::Library& lists) {
  lists.impl("add.Tensor", add_list);
  lists.impl("add_.Tensor", add_list_in_place);
  lists.impl("sub.Tensor", [](const Tensor& self, const Tensor& other, const at::Scalar& alpha) {
    return add_list(self, other, -alpha);
  });
  lists.impl("sub_.Tensor", [](Tensor& self, const Tensor& other, const at::Scalar& alpha) -> Tensor& {
    return add_list_in_place(self, other, -alpha);
  });
  lists.impl("mul.Tensor", multiply_list);
  lists.impl("mul_.Tensor", [](Tensor& self, const Tensor& other) -> Tensor& {
    const Tensor& factor = number_for(self, other, "aten::mul_");
    values_in(self).mul_(factor);
    return self;
  });
  lists.impl("mul_.Scalar", [](Tensor& self, const at::Scalar& factor) -> Tensor& {
    values_in(self).mul_(factor);
    return self;
  });
  lists.impl("div.Tensor", [](const Tensor& self, const Tensor& other) {
    const Tensor& divisor = number_for(self, other, "aten::div");
    return with_values(self, values_in(self).div(divisor));
  });
  lists.impl("div_.Tensor", [](Tensor& self, const Tensor& other) -> Tensor& {
    const Tensor& divisor = number_for(self, other, "aten::div_");
    values_in(self).div_(divisor);
    return self;
  });
  lists.impl("neg", [](const Tensor& self) { return with_values(self, values_in(self).neg()); });
  lists.impl("neg_", [](Tensor& self) -> Tensor& { return self.mul_(-1); });
  lists.impl("linalg_vector_norm", norm_of_list);
}

}  // namespace

void drop_gaps(const Tensor& list) {
  if (!is_row_list(list) || list._nnz() == 0) return;
  const at::NoGradGuard no_gradients;
  const Tensor kept = ids_in(list).ne(list.size(0)).nonzero().select(1, 0);
  if (kept.numel() == list._nnz()) return;
  parts_of(list).indices().set_(parts_of(list).indices().index_select(1, kept));
  values_in(list).set_(values_in(list).index_select(0, kept));
}

optional<Tensor> take_earlier_list(const Tensor& list) {
  const optional<Tensor> indices = Recorder::get().take_forerunner(parts_of(list).indices());
  const optional<Tensor> values = Recorder::get().take_forerunner(values_in(list));
  return indices && values ? optional(list_of(indices->select(0, 0), *values, list.sizes(), false)) : std::nullopt;
}

// These are only ever passed to the recorder, so their one kernel is the Meta kernel.
TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def(ops::TakeListedRows::kName, describe_taken);
  library.def(ops::AddListedRows::kName, describe_added);
  library.def(ops::Distinct::kName, describe_distinct);
}

void register_sparse_ops(torch::Library& kernels, torch::Library& autograd) {
  for (torch::Library* library : {&kernels, &autograd}) library->impl("embedding_sparse_backward", rows_gradient);
  torch::Library& lists = new_library("aten", c10::DispatchKey::SparsePrivateUse1);
  lists.impl("_sparse_coo_tensor_with_dims", empty_list);
  lists.impl("_sparse_coo_tensor_with_dims_and_tensors", list_from);
  lists.impl("_indices", at::native::_indices_sparse);
  lists.impl("_values", at::native::_values_sparse);
  lists.impl("indices", at::native::indices_sparse);
  lists.impl("values", at::native::values_sparse);
  lists.impl("_nnz", at::native::_nnz_sparse);
  lists.impl("sparse_dim", at::native::sparse_dim_sparse);
  lists.impl("dense_dim", at::native::dense_dim_sparse);
  lists.impl("is_coalesced", at::native::is_coalesced_sparse);
  lists.impl("_coalesced_", at::native::_coalesced_sparse_);
  lists.impl("_coalesce", coalesce_list);
  lists.impl("clone", [](const Tensor& self, optional<at::MemoryFormat>) {
    return with_values(self, values_in(self).clone(at::MemoryFormat::Contiguous));
  });
  lists.impl("zero_", [](Tensor& self) -> Tensor& {
    parts_of(self).resize_and_clear_(1, self.dim() - 1, self.sizes());
    return self._coalesced_(true);
  });
  lists.impl("_to_dense", [](const Tensor& self, optional<at::ScalarType> dtype, optional<bool>) {
    TORCH_CHECK(!dtype, "dtype argument is not supported by sparse_to_dense");
    return with_rows_added(at::zeros(self.sizes(), values_in(self).options()), ids_in(self), values_in(self));
  });
  lists.impl("_to_copy", convert_list);
  lists.impl("copy_", copy_list);
  lists.impl("sparse_mask", take_by_list);
  register_arithmetic(lists);
}

}  // namespace meshwright
