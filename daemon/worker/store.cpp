#include "daemon/worker/store.h"

#include <ATen/ops/empty.h>

namespace meshwright {

void Store::set_limit(int64_t bytes) {
  limit_ = bytes;
  pool_.set_limit(bytes);
}

Store::Held& Store::find(int64_t handle) {
  const auto found = values_.find(handle);
  require(found != values_.end(), "the worker holds no value ", handle);
  return found->second;
}

at::Tensor Store::download(int64_t handle) {
  const Held& held = find(handle);
  return backend_.download(held.tensor, held.made);
}

std::span<const std::byte> Store::bytes_of(int64_t handle) {
  const at::Tensor& tensor = find(handle).tensor;
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()};
}

void Store::release(int64_t handle) {
  if (const auto held = values_.extract(handle)) saver_.await(held.mapped().tensor.const_data_ptr());
}

int64_t Store::weight_bytes() const {
  int64_t bytes = 0;
  for (const auto& [handle, held] : values_) bytes += held.weight ? static_cast<int64_t>(held.tensor.nbytes()) : 0;
  return bytes;
}

void Store::make_room(int64_t bytes, const Tensors& also) {
  if (static_cast<int64_t>(pool_.usage().live) + Block::aligned(bytes) > limit_) {
    for (auto& [handle, held] : values_) held.cast.reset();
  }
  auto list_movable = [&] {
    Pool::Movable movable;
    auto offer = [&](const at::Tensor& tensor) {
      if (!tensor.defined()) return;
      movable[tensor.storage().data()] = [this, &storage = tensor.storage()](void* address) {
        storage.set_data_ptr(backend_.adopt(address)).release_context();
      };
    };
    for (auto& [handle, held] : values_) {
      held.made.reset();
      offer(held.tensor);
      offer(held.cast);
    }
    std::ranges::for_each(also, offer);
    return movable;
  };
  pool_.make_room(bytes, list_movable, [this](const void* block) { saver_.await(block); });
}

void Store::shrink() {
  const Pool::Usage usage = pool_.usage();
  make_room(static_cast<int64_t>(usage.reserved - usage.live));
  backend_.trim();
}

at::Tensor Store::allocate(const TensorType& type) {
  make_room(type.bytes());
  return at::empty(type.shape, backend_.target().options(static_cast<at::ScalarType>(type.dtype)));
}

Tensors Store::take_inputs(const Executor& executor, const std::vector<int64_t>& handles) {
  const Plan& plan = executor.plan();
  Tensors inputs(plan.inputs.size());
  // From the end, as the casts stand there, and are found by their sources.
  for (size_t index = inputs.size(); index-- > 0;) {
    const Binding& binding = plan.inputs[index];
    if (!executor.holds(binding.buffer)) continue;
    const int64_t handle = handles.at(binding.cast_of < 0 ? index : binding.cast_of);
    Held& held = find(handle);
    held.weight = held.weight || binding.weight;
    inputs[index] = binding.cast_of < 0 ? held.tensor : std::exchange(held.cast, {});
    if (binding.cast_of < 0 && !binding.kept) values_.erase(handle);
  }
  for (size_t index = handles.size(); index < inputs.size(); ++index) {
    const Binding& binding = plan.inputs[index];
    const DType dtype = plan.buffers[binding.buffer].type.dtype;
    at::Tensor& cast = inputs[index];
    if (!executor.holds(binding.buffer) || (cast.defined() && cast.scalar_type() == static_cast<at::ScalarType>(dtype)))
      continue;
    cast.reset();
    make_room(inputs[binding.cast_of].numel() * item_size(dtype), inputs);
    cast = inputs[binding.cast_of].to(static_cast<at::ScalarType>(dtype));
  }
  return inputs;
}

void Store::adopt_outputs(Tensors& outputs, std::byte* arena, int64_t arena_bytes) {
  std::vector<Run> parts;
  for (at::Tensor& output : outputs) {
    auto* start = output.defined() ? static_cast<std::byte*>(output.data_ptr()) : nullptr;
    if (start < arena || start >= arena + arena_bytes) continue;
    parts.push_back({start - arena, static_cast<int64_t>(output.nbytes())});
    // The kernel's tensor ends here, and its loan of the place with it.
    output = tensor_in({{}, output.nbytes(), backend_.adopt(start)}, output.sizes(), output.scalar_type());
  }
  pool_.split(arena, parts);
}

void Store::run(Executor& executor, const std::vector<int64_t>& inputs, const std::vector<int64_t>& outputs,
                Scalars scalars, Onlooker& onlooker) {
  const Stage& stage = executor.stage();
  Tensors operands = take_inputs(executor, inputs);
  make_room(stage.arena_bytes + stage.scratch_bytes, operands);
  auto* arena = stage.arena_bytes == 0 ? nullptr : static_cast<std::byte*>(pool_.allocate(stage.arena_bytes));
  backend_.note_arena();
  Tensors results = executor.run(std::move(operands), scalars, arena, &onlooker);
  if (arena != nullptr) adopt_outputs(results, arena, stage.arena_bytes);
  for (size_t index = 0; index < results.size(); ++index) {
    const Binding& binding = executor.plan().outputs[index];
    if (!executor.holds(binding.buffer)) continue;
    if (binding.cast_of < 0) {
      values_[outputs.at(index)] = {std::move(results[index]), binding.weight, {}, executor.take_mark(binding.buffer)};
    } else {
      find(outputs.at(binding.cast_of)).cast = std::move(results[index]);
    }
  }
}

}  // namespace meshwright
