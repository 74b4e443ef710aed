#include "shim/recorder/device/placeholders.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>

#include "ops/sources.h"
#include "shim/recorder/device/arguments.h"
#include "shim/recorder/device/python.h"
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/device/storage.h"

namespace meshwright {
namespace {

using HostTensors = std::vector<at::Tensor>;

at::ScalarType scalar_type_of(const Geometry& geometry) { return static_cast<at::ScalarType>(geometry.dtype); }
bool is_inexact(const GeometryPtr& geometry) {
  return geometry && !at::isIntegralType(scalar_type_of(*geometry), /*includeBool=*/true);
}

// A model asks of its whole batch's positions whether it needs a mask, and the answer changes the graph.
int64_t most_guessed(const Call& call, c10::ArrayRef<at::Tensor> operands) {
  constexpr int64_t kMostTokens = 1 << 25;
  for (size_t index = 0; index < operands.size(); ++index) {
    if (call.operands[index].base && cell_of(operands[index]).value()->tainted) return Value::kMostGuessed;
  }
  return std::ranges::any_of(call.outputs(), is_inexact) ? Value::kMostGuessed : kMostTokens;
}

Blob guess_from(const at::Tensor& result, const Geometry& geometry) {
  const auto owner = std::make_shared<const at::Tensor>(result.to(scalar_type_of(geometry)).contiguous());
  return {owner, {static_cast<std::byte*>(owner->data_ptr()), owner->nbytes()}};
}

// `compute` gets the defined operands on the CPU, and returns the new tensors. With `by_element`, it gives a result of
// equal elements for operands of equal elements, so that one of each will do.
Guesses guess(const Call& call, c10::ArrayRef<at::Tensor> operands, bool by_element,
              c10::function_ref<HostTensors(const HostTensors&)> compute) {
  const c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
  const std::vector<GeometryPtr> outputs = call.outputs();
  const bool makes_reals = std::ranges::any_of(outputs, is_inexact);
  auto is_small = [most = most_guessed(call, operands)](const GeometryPtr& geometry) {
    return !geometry || product(geometry->sizes) <= most;
  };
  bool small = std::ranges::all_of(outputs, is_small);
  HostTensors wholes(operands.size());
  for (size_t index = 0; index < operands.size(); ++index) {
    const Call::Operand& operand = call.operands[index];
    if (!operand.base) continue;
    const Value& value = *cell_of(operands[index]).value();
    if (makes_reals && is_inexact(operand.base) && (value.weight || !(value.upload || value.guess))) return {};
    wholes[index] = placeholder_for(value);
    if (operand.base->dtype != operand.view->dtype) return {};
    small = small && is_small(operand.base) && is_small(operand.view);
    by_element = by_element && without_repeats(wholes[index]).numel() == 1 && operand.writes == operand.replaces;
  }
  if (call.random || outputs.empty() || !(small || by_element)) return {};

  HostTensors stand_ins;
  HostTensors made;
  for (size_t index = 0; index < operands.size(); ++index) {
    const auto& [base, view, writes, replaces] = call.operands[index];
    if (!view) continue;
    const Geometry& shape = base ? *base : *view;
    const Shape ones(view->sizes.size(), 1);
    const at::Tensor storage = by_element ? at::empty_strided(ones, ones, scalar_type_of(shape))
                                          : at::empty_strided(shape.sizes, shape.strides, scalar_type_of(shape));
    if (base) storage.copy_(by_element ? without_repeats(wholes[index]).reshape({}) : wholes[index]);
    stand_ins.push_back(by_element ? storage : storage.as_strided(view->sizes, view->strides, view->offset));
    if (writes) made.push_back(replaces ? stand_ins.back() : storage);
  }
  try {
    std::ranges::move(compute(stand_ins), std::back_inserter(made));
  } catch (const std::exception& error) {  // Placeholders need not make sense to the op.
    dismiss_error(error);
    return {};
  }
  Guesses guesses(outputs.size());
  for (size_t index = 0; index < outputs.size() && made.size() == outputs.size(); ++index) {
    if (outputs[index] && made[index].defined()) guesses[index] = guess_from(made[index], *outputs[index]);
  }
  return guesses;
}

}  // namespace

at::Tensor placeholder_for(const Value& value) {
  const Geometry& geometry = *value.geometry;
  const at::ScalarType dtype = scalar_type_of(geometry);
  const Blob* known = value.upload ? &value.upload->whole : (value.guess ? &*value.guess : nullptr);
  const bool is_whole = known != nullptr && std::ssize(known->bytes) == value.bytes();
  if (!is_whole && !(known != nullptr && std::ssize(known->bytes) == item_size(geometry.dtype))) {
    // A loss is finite and no cause for alarm. A question about large inputs gets a yes.
    return at::full({}, is_inexact(value.geometry) || !value.tainted ? 1 : 0, dtype).expand(geometry.sizes);
  }
  const auto keep_alive = [owner = known->owner](void*) {};
  return at::from_blob(known->bytes.data(), is_whole ? geometry.sizes : Shape(), keep_alive, dtype)
      .expand(geometry.sizes);
}

Guesses guess_op(const Call& call, c10::ArrayRef<at::Tensor> operands, const c10::OperatorHandle& op,
                 c10::ArrayRef<c10::IValue> arguments) {
  if (ops::is<ops::Full>(call.op)) {
    return guess(call, operands, true, [&](const HostTensors&) {
      return HostTensors{at::full({}, arguments[0].toScalar(), arguments[2].toScalarType())};
    });
  }
  if (!is_aten(call.op.name)) return {};
  const bool by_element = op.hasTag(at::Tag::pointwise) || has(call.op, Trait::kKeepsUniform);
  return guess(call, operands, by_element, [&](const HostTensors& stand_ins) {
    auto next = stand_ins.begin();
    auto on_host = [&](const at::Tensor& tensor) { return tensor.device().type() == kMesh ? *next++ : tensor; };
    torch::jit::Stack stack;
    for (const c10::IValue& value : arguments)
      stack.push_back(value.isDevice() ? c10::IValue(c10::Device(at::kCPU)) : map_tensors(value, on_host));
    op.callBoxed(stack);
    HostTensors results;
    for (size_t index = 0; index < stack.size(); ++index) {
      if (op.schema().returns()[index].alias_info() == nullptr)
        for_each_tensor(stack[index], [&](const at::Tensor& result) { results.push_back(result); });
    }
    return results;
  });
}

Guesses guess_copy(const Call& call, c10::ArrayRef<at::Tensor> operands) {
  return guess(call, operands, call.operands[0].replaces, [](const HostTensors& stand_ins) {
    stand_ins[0].copy_(stand_ins[1]);
    return HostTensors();
  });
}

}  // namespace meshwright
