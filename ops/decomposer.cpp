#include "ops/decomposer.h"

#include <algorithm>

#include "ops/sources.h"

namespace meshwright {

Replacement Decomposer::replace(const Op& op) {
  const auto& decompositions = definition_of(op).decompositions;
  const auto found = decompositions.find(op.name.overload());
  if (found == decompositions.end() || op.in_place() || op.inputs.empty() || op.inputs[0] == kNoValue) return {};
  return found->second(*this, op);
}

const Op* Decomposer::find_maker(ValueId value) {
  makers_.resize(built_.values.size(), -1);
  for (; seen_ < built_.ops.size(); ++seen_) {
    for (const ValueId output : built_.ops[seen_].outputs) {
      if (output != kNoValue) makers_[output] = static_cast<int>(seen_);
    }
  }
  return makers_[value] < 0 ? nullptr : &built_.ops[makers_[value]];
}

ValueId Decomposer::full(int64_t number, const TensorType& result) {
  return emit(ops::Full::kName, {number}, {}, result);
}

ValueId Decomposer::count_to(int64_t end) {
  return emit("aten::arange", {end, static_cast<int64_t>(DType::kInt64), {}, DeviceArg{}, {}}, {},
              {DType::kInt64, {end}});
}

TensorType Decomposer::reduced(ValueId x, const Ints& dims) const {
  TensorType result = type(x);
  for (int dim = 0; dim < result.rank(); ++dim) {
    if (dims.empty() || std::ranges::count(dims, dim) > 0) result.shape[dim] = 1;
  }
  return result;
}

ValueId Decomposer::sum(ValueId x, const Ints& dims) {
  return emit("aten::sum.dim_IntList", {TensorArg{}, dims, true, {}}, {x}, reduced(x, dims));
}

ValueId Decomposer::maximum(ValueId x, const Ints& dims) {
  return emit("aten::amax", {TensorArg{}, dims, true}, {x}, reduced(x, dims));
}

std::vector<ValueId> Decomposer::copy_of(Op op) {
  for (ValueId& output : op.outputs) output = add_value(type(output));
  append(op);
  return op.outputs;
}

OpDefinition::Decomposition of_reals(OpDefinition::Decomposition decompose) {
  return [decompose = std::move(decompose)](Decomposer& d, const Op& op) {
    const TensorType first = d.type(op.inputs[0]);
    return is_floating(first.dtype) && first.elements() > 0 ? decompose(d, op) : std::nullopt;
  };
}

}  // namespace meshwright
