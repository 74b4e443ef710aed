#include "worker/slot.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

#include "ir/strides.h"

namespace meshwright {
namespace {

// A place is no use to a kernel while an operand lies in it. That operand is then to be overwritten.
Tensors run_steered(const Kernel& kernel, Tensors& inputs, Scalars scalars, const std::vector<Slot*>& targets) {
  c10::SmallVector<Place, 3> places;
  for (const Slot* target : targets) {
    if (target == nullptr || !target->has_place()) continue;
    auto is_there = [&](const at::Tensor& input) { return input.defined() && target->overlaps(input); };
    if (std::ranges::none_of(inputs, is_there)) places.push_back(target->place());
  }
  const Steering steering(places);
  return kernel(inputs, scalars);
}

// A kernel may have made a result in scratch memory, in another order, or even in another result's place.
void settle(Tensors& results, const std::vector<Slot*>& targets) {
  for (size_t index = 0; index < results.size(); ++index) {
    at::Tensor& result = results[index];
    if (targets[index] == nullptr || targets[index]->is_settled(result)) continue;
    auto is_in_the_way = [&](const Slot* target) { return target != nullptr && target->overlaps(result); };
    if (std::ranges::any_of(targets, is_in_the_way)) result = result.clone();
  }
  for (size_t index = 0; index < results.size(); ++index) {
    if (targets[index] != nullptr) targets[index]->settle(std::move(results[index]));
  }
}

}  // namespace

Slot::Slot(const Buffer& buffer, Seat seat, const Block* block, std::byte* const* base, const Target& target)
    : shape_(buffer.local_shape(seat)),
      strides_(dense_strides(shape_, buffer.strides)),
      options_(target.options(static_cast<at::ScalarType>(buffer.type.dtype))),
      bytes_(product(shape_) * item_size(buffer.type.dtype)),
      base_(base),
      offset_(block == nullptr ? 0 : block->offset_in(seat.micro_batch)) {}

bool Slot::overlaps(const at::Tensor& other) const {
  if (!has_place()) return false;
  const auto* start = static_cast<const std::byte*>(other.storage().data());
  return start < *base_ + offset_ + bytes_ && *base_ + offset_ < start + other.storage().nbytes();
}

const at::Tensor& Slot::make() {
  if (has_place()) return tensor = tensor_at(place().address, shape_, strides_, options_);
  return tensor = at::empty_strided(shape_, strides_, options_);
}

// A kernel may give a wider type than the plan has.
bool Slot::is_settled(const at::Tensor& result) const {
  require(result.defined(), "it gave no result where the plan expects one");
  if (!result.sizes().equals(shape_)) {
    fail("it gave a result of shape ", result.sizes(), " where the plan expects [", join(shape_), "]");
  }
  if (result.dtype() != options_.dtype() || result.device() != options_.device() || result.is_conj() || result.is_neg())
    return false;
  if (!has_place()) return base_ == nullptr;
  for (size_t dim = 0; dim < shape_.size(); ++dim) {
    if (shape_[dim] > 1 && result.strides()[dim] != strides_[dim]) return false;
  }
  return result.const_data_ptr() == place().address;
}

void Slot::settle(at::Tensor result) {
  if (is_settled(result)) {
    tensor = std::move(result);
  } else {
    make().copy_(result);
  }
}

void Slot::borrow(at::Tensor view) {
  is_settled(view);
  tensor = std::move(view);
}

void compute_into(const Kernel& kernel, Tensors& inputs, Scalars scalars, const std::vector<Slot*>& targets) {
  Tensors results = run_steered(kernel, inputs, scalars, targets);
  require(results.size() == targets.size(), "it gave ", results.size(), " results, not ", targets.size());
  settle(results, targets);
}

at::Tensor tensor_at(void* address, at::IntArrayRef shape, at::IntArrayRef strides, const at::TensorOptions& options) {
  return at::for_blob(address, shape).strides(strides).options(options).target_device(options.device()).make_tensor();
}

at::Tensor tensor_in(const c10::Storage& storage, at::IntArrayRef shape, at::ScalarType dtype) {
  const at::TensorOptions options = at::TensorOptions(dtype).device(storage.device());
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(options.computeDispatchKey()), options.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

}  // namespace meshwright
