#pragma once

#include <ATen/core/Tensor.h>

#include "shim/recorder/tape/value.h"

// Mesh tensors have sizes and strides but no data. A Cell stands where their storage's memory would be.
namespace meshwright {

// Throws for any index but 0.
void check_device(c10::Device device);

c10::Allocator* mesh_allocator();
// Not so on another device, or for a wrapper such as a fake tensor.
bool has_cell(const at::Tensor& tensor);
Cell& cell_of(const c10::Storage& storage);
inline Cell& cell_of(const at::Tensor& tensor) { return cell_of(tensor.storage()); }

// Throws for an element type that workers do not have.
DType dtype_of(at::ScalarType type);
Geometry geometry_of(const at::Tensor& tensor);
bool has_geometry(const at::Tensor& tensor, const Geometry& geometry);
// Whether the tensor shows each byte of its storage exactly once.
bool covers_storage(const at::Tensor& tensor);
// With size 1 in each dimension that was expanded.
at::Tensor without_repeats(at::Tensor tensor);

// With a new storage that holds nothing yet.
at::Tensor new_tensor(const Geometry& geometry);
// Another view of a mesh storage.
at::Tensor tensor_over(const c10::Storage& storage, const Geometry& geometry);
// Keeps the contents, as far as they fit.
void resize_storage(const c10::Storage& storage, size_t bytes);

// A mesh tensor with the present contents of a CPU tensor.
at::Tensor upload(const at::Tensor& host, at::ScalarType dtype);
// A row-major tensor for a value that is new.
at::Tensor tensor_of(const ValuePtr& value);
// torch.load moves bare bytes, and gives them a type afterwards. Between these two calls, bytes of a mapped file that
// this thread uploads are only borrowed, so that the workers can take them from the file once `type_borrowed` has
// heard of their first tensor. The others are copied at the end.
void begin_borrowing();
void end_borrowing();
void type_borrowed(const at::Tensor& tensor);
// Marks the storage as a weight if the tensor is a parameter.
void note_parameter(const at::Tensor& tensor);
// Makes sure that the tensor's storage has a value that can be read through it, and returns its cell.
Cell& prepare_to_read(const at::Tensor& tensor);

}  // namespace meshwright
