#include "ops/graph_builder.h"

#include <algorithm>

#include "ops/layouts.h"

namespace meshwright {

void GraphBuilder::set_origin(int origin, int module, bool backward) {
  origin_ = origin;
  module_ = module;
  backward_ = backward;
}

void GraphBuilder::append(Op op) {
  op.origin = origin_;
  op.module = module_;
  op.backward = backward_;
  graph_.ops.push_back(std::move(op));
}

ValueId GraphBuilder::emit(OpName name, std::vector<Arg> args, std::vector<ValueId> inputs, TensorType result) {
  const ValueId value = graph_.add_value(std::move(result));
  append({name, std::move(args), std::move(inputs), {value}});
  return value;
}

ValueId GraphBuilder::view(const char* name, ValueId value, std::vector<Arg> args, const Ints& detail,
                           TensorType result) {
  const auto [known, added] = views_.try_emplace({name, value, detail, result.shape});
  if (added) known->second = emit(name, std::move(args), {value}, std::move(result));
  return known->second;
}

ValueId GraphBuilder::reshape(ValueId value, const Shape& shape) {
  if (type(value).shape == shape) return value;
  if (const auto earlier = reshaped_from_.find(value); earlier != reshaped_from_.end()) {
    return reshape(earlier->second, shape);
  }
  const ValueId result = view(ops::Reshape::kName, value, {TensorArg{}}, {}, {type(value).dtype, shape});
  reshaped_from_[result] = value;
  return result;
}

ValueId GraphBuilder::permute(ValueId value, Ints order) {
  if (const auto earlier = permuted_from_.find(value); earlier != permuted_from_.end()) {
    for (int64_t& dim : order) dim = earlier->second.second[dim];
    value = earlier->second.first;
  }
  if (std::ranges::is_sorted(order)) return value;
  const TensorType source = type(value);
  TensorType permuted = source;
  for (size_t dim = 0; dim < order.size(); ++dim) permuted.shape[dim] = source.shape[order[dim]];
  const ValueId result = view(ops::Permute::kName, value, {TensorArg{}, order}, order, permuted);
  permuted_from_[result] = {value, std::move(order)};
  return result;
}

ValueId GraphBuilder::expand(ValueId value, const Shape& shape) {
  Shape padded = type(value).shape;
  padded.insert(padded.begin(), shape.size() - padded.size(), 1);
  value = reshape(value, padded);
  return padded == shape ? value : view(ops::Expand::kName, value, {TensorArg{}}, {}, {type(value).dtype, shape});
}

ValueId GraphBuilder::slice(ValueId value, int64_t dim, int64_t start, int64_t length, int64_t step) {
  TensorType part = type(value);
  if (part.shape[dim] == length) return value;
  part.shape[dim] = length;
  return view(ops::Slice::kName, value, {TensorArg{}, dim, start, step}, {dim, start, step}, part);
}

ValueId GraphBuilder::cast(ValueId value, DType dtype) {
  if (type(value).dtype == dtype) return value;
  return view(ops::Cast::kName, value, {TensorArg{}}, {static_cast<int64_t>(dtype)}, {dtype, type(value).shape});
}

void remove_dead_ops(Graph& graph) {
  std::vector<bool> live(graph.values.size());
  for (const GraphOutput& output : graph.outputs) live[output.value] = true;
  auto is_live = [&](ValueId value) { return value != kNoValue && live[value]; };
  std::vector<Op> kept;
  for (auto op = graph.ops.rbegin(); op != graph.ops.rend(); ++op) {
    if (!op->outputs.empty() && std::ranges::none_of(op->outputs, is_live)) continue;
    for (const ValueId value : op->inputs) {
      if (value != kNoValue) live[value] = true;
    }
    kept.push_back(std::move(*op));
  }
  std::ranges::reverse(kept);
  graph.ops = std::move(kept);
}

}  // namespace meshwright
