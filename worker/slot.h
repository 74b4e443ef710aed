#pragma once

#include "kernels/common/allocator.h"
#include "kernels/common/kernel.h"

namespace meshwright {

// A buffer on one rank in one micro-batch: its tensor while it lives, and the memory that the plan has set aside for
// it.
class Slot {
 public:
  // `base` will point at the start of the arena, or of the input, that holds `block`. Both may be null.
  Slot(const Buffer& buffer, Seat seat, const Block* block, std::byte* const* base, const Target& target);

  bool has_place() const { return base_ != nullptr && bytes_ > 0; }
  size_t bytes() const { return bytes_; }
  Place place() const { return {*base_ + offset_, bytes_}; }
  bool overlaps(const at::Tensor& other) const;

  // Makes the tensor, unfilled.
  const at::Tensor& make();
  // Throws unless a kernel's result has the slot's shape. Says whether it also lies as planned.
  bool is_settled(const at::Tensor& result) const;
  // Takes the result, or a copy of it. A result that is not settled must not overlap the slot.
  void settle(at::Tensor result);
  // Takes a view of another slot's tensor, wherever it lies.
  void borrow(at::Tensor view);

  at::Tensor tensor;

 private:
  Shape shape_;
  Ints strides_;
  at::TensorOptions options_;
  size_t bytes_;
  std::byte* const* base_;
  int64_t offset_ = 0;
};

// Runs the kernel, and leaves each result in its slot. A null slot is for a result that is not wanted.
void compute_into(const Kernel& kernel, Tensors& inputs, Scalars scalars, const std::vector<Slot*>& targets);

// It does not own the memory.
at::Tensor tensor_at(void* address, at::IntArrayRef shape, at::IntArrayRef strides, const at::TensorOptions& options);
// A row-major tensor that owns `storage`, or shares it.
at::Tensor tensor_in(const c10::Storage& storage, at::IntArrayRef shape, at::ScalarType dtype);

}  // namespace meshwright
