// Allocation, views, fills, and copies to, from and within the device.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include "ops/sources.h"
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/device/storage.h"
#include "shim/recorder/ops/record_op.h"
#include "shim/recorder/ops/refusals.h"
#include "shim/recorder/ops/registration.h"

namespace meshwright {
namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
// A view is read by fetching its whole storage, which needs no plan, unless that moves this much more.
constexpr size_t kMostWastedBytes = size_t{1} << 20;

at::ScalarType checked_dtype(optional<at::ScalarType> dtype, optional<at::Layout> layout, optional<at::Device> device) {
  if (layout) check_layout(*layout);
  if (device) check_device(*device);
  return static_cast<at::ScalarType>(dtype_of(c10::dtype_or_default(dtype)));
}

Tensor empty(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout> layout, optional<at::Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, mesh_allocator(), kKeys, checked_dtype(dtype, layout, device), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                     optional<at::Device> device, optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, mesh_allocator(), kKeys, checked_dtype(dtype, layout, device));
}

Tensor zero_tensor(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                   optional<at::Device> device, optional<bool> pinned) {
  return at::zeros(size, dtype, layout, device, pinned);
}

// The CPU's kernels for these touch only metadata.
void as_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  note_parameter(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor());
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

Tensor as_strided(const Tensor& self, IntArrayRef size, IntArrayRef stride, optional<int64_t> offset) {
  note_parameter(self);
  return at::native::as_strided_tensorimpl(self, size, stride, offset);
}

void grow_to_fit(const Tensor& self) {
  const size_t bytes =
      at::detail::computeStorageNbytes(self.sizes(), self.strides(), self.itemsize(), self.storage_offset());
  if (bytes > self.storage().nbytes()) resize_storage(self.storage(), bytes);
}

const Tensor& resize(const Tensor& self, IntArrayRef size, optional<at::MemoryFormat> format) {
  at::detail::check_size_nonnegative(size);
  if (self.sizes() != size) self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_to_fit(self);
  return self;
}

Tensor& set_storage(Tensor& self, at::Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  at::native::checkSetStorage(self, std::move(storage), offset, size, stride);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  if (stride.empty()) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  } else {
    self.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride);
  }
  grow_to_fit(self);
  type_borrowed(self);
  return self;
}

Tensor& set_empty(Tensor& self) { return self.set_(at::empty({0}, self.options())); }

// A CPU tensor that may share memory with the recorder, and so must only be copied from.
Tensor download(const Tensor& source) {
  if (source.storage().nbytes() > source.nbytes() + kMostWastedBytes) return download(source.clone());
  const Cell& cell = prepare_to_read(source);
  Tensor memory = Recorder::get().read(cell);
  const Geometry& base = *cell.base();
  if (has_geometry(source, base)) return memory;
  if (memory.strides() != IntArrayRef(base.strides)) {
    memory = at::empty_strided(base.sizes, base.strides, memory.options()).copy_(memory);
  }
  return at::empty({0}, source.dtype())
      .set_(memory.storage(), source.storage_offset(), source.sizes(), source.strides());
}

// The same memory without the flags that make it read as conjugated or negated.
Tensor without_flags(const Tensor& tensor) {
  return tensor.is_conj() || tensor.is_neg() ? tensor_over(tensor.storage(), geometry_of(tensor)) : tensor;
}

Tensor& copy(Tensor& self, const Tensor& source, bool) {
  if (self.device().type() != kMesh) {
    if (source.numel() == 0) return self;
    const Tensor host = download(without_flags(source));
    const Tensor signed_host = source.is_neg() ? host._neg_view() : host;
    return self.copy_(source.is_conj() ? signed_host.conj() : signed_host);
  }
  if (!at::is_expandable_to(source.sizes(), self.sizes())) source.expand(self.sizes());  // Throws PyTorch's words.
  at::assert_no_internal_overlap(self);
  if (self.numel() == 0) return self;
  const bool uploads = source.device().type() != kMesh;
  Tensor plain = uploads ? upload(source, self.scalar_type()) : without_flags(source);
  if (self.is_conj() != (!uploads && source.is_conj())) plain = plain.conj_physical();
  if (self.is_neg() != (!uploads && source.is_neg())) plain = plain.neg();
  record_copy(self, plain);
  return self;
}

at::Scalar item(const Tensor& self) { return download(without_flags(self)).item(); }

Tensor& fill(Tensor& self, const at::Scalar& value) {
  static const c10::OperatorHandle full = find_op(ops::Full::kName);
  at::scalar_tensor(value, self.dtype());  // Throws here if the value does not fit the type.
  Tensor target = without_repeats(self);
  copy(target, record(full, {value, target.sizes(), target.scalar_type()}), false);
  return self;
}

Tensor& fill_from(Tensor& self, const Tensor& value) {
  TORCH_CHECK(value.dim() == 0, "fill_ only supports 0-dimension value tensor but got tensor with ", value.dim(),
              " dimensions.");
  if (value.is_cpu()) return self.fill_(value.item());
  without_repeats(self).copy_(value);
  return self;
}

Tensor& zero(Tensor& self) { return fill(self, 0); }

bool equal(const Tensor& self, const Tensor& other) {
  return self.sizes() == other.sizes() && self.eq(other).all().item<bool>();
}

// Lets Module.to() move a parameter in place, which keeps tied weights tied. PyTorch asks before every
// assignment to `.data`, and gives no other notice of one.
bool can_swap_data(const Tensor& self, const Tensor& from) {
  auto plain = [](const Tensor& tensor) {
    return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
           (tensor.is_cpu() || tensor.device().type() == kMesh);
  };
  if (!plain(self) || !plain(from)) return false;
  Recorder::get().note_rebinding(self, from);
  return true;
}

Tensor describe_new(const at::Scalar&, IntArrayRef size, at::ScalarType dtype) {
  return at::empty(size, at::TensorOptions(dtype).device(at::kMeta));
}

}  // namespace

// These are only ever passed to the recorder, so their one kernel is the Meta kernel.
TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("full(Scalar value, int[] size, ScalarType dtype) -> Tensor", describe_new);
  library.def("uniform(Scalar key, int[] size, ScalarType dtype) -> Tensor", describe_new);
  library.def("normal(Scalar key, int[] size, ScalarType dtype) -> Tensor", describe_new);
}

void register_memory_ops(torch::Library& kernels) {
  register_refusals(kernels);
  kernels.impl("empty.memory_format", empty);
  kernels.impl("empty_strided", empty_strided);
  kernels.impl("_efficientzerotensor", zero_tensor);
  kernels.impl("as_strided", as_strided);
  for (const char* name : {"view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
                           "set_.source_Storage", "set_.source_Tensor"}) {
    kernels.impl(name, torch::CppFunction::makeFromBoxedFunction<as_on_cpu>());
  }
  kernels.impl("resize_", resize);
  kernels.impl("set_.source_Storage_storage_offset", set_storage);
  kernels.impl("set_", set_empty);
  kernels.impl("copy_", copy);
  kernels.impl("_local_scalar_dense", item);
  kernels.impl("fill_.Scalar", fill);
  kernels.impl("fill_.Tensor", fill_from);
  kernels.impl("zero_", zero);
  kernels.impl("equal", equal);
  kernels.impl("record_stream", [](Tensor&, at::Stream) {});
  kernels.impl("_has_compatible_shallow_copy_type", can_swap_data);
}

}  // namespace meshwright
