#include "ir/graph.h"

#include <algorithm>

namespace meshwright {
namespace {

void validate_args(const Op& op, int scalar_inputs) {
  int64_t tensors = 0;
  for (const Arg& arg : op.args) {
    if (std::holds_alternative<TensorArg>(arg)) ++tensors;
    if (const auto* list = std::get_if<TensorListArg>(&arg)) tensors += list->count;
    if (const auto* scalar = std::get_if<ScalarInput>(&arg)) {
      require(scalar->slot >= 0 && scalar->slot < scalar_inputs, op.name, " reads a scalar input that does not exist");
    }
  }
  require(op.seed_slot < scalar_inputs, op.name, " is seeded by a scalar input that does not exist");
  require(tensors == std::ssize(op.inputs), op.name, " has ", op.inputs.size(), " inputs for ", tensors, " arguments");
}

}  // namespace

Ints dims_of(const Arg& arg, size_t rank) {
  Ints dims;
  if (const auto* one = std::get_if<int64_t>(&arg)) dims = {*one};
  if (const auto* several = std::get_if<Ints>(&arg)) dims = *several;
  for (int64_t& dim : dims) {
    if (dim < 0) dim += static_cast<int64_t>(std::max<size_t>(rank, 1));
  }
  return dims;
}

Op Op::with_arg(size_t index, Arg value) const {
  Op changed = *this;
  changed.args.at(index) = std::move(value);
  return changed;
}

ValueId Graph::add_value(TensorType type) {
  values.push_back(std::move(type));
  return static_cast<ValueId>(values.size() - 1);
}

void validate(const Graph& graph) {
  std::vector<bool> defined(graph.values.size());
  auto exists = [&](ValueId value) { return value >= 0 && value < std::ssize(defined); };
  auto define = [&](ValueId value) {
    require(exists(value) && !defined[value], "value ", value, " is unknown or defined twice");
    defined[value] = true;
  };
  auto use = [&](ValueId value) { require(exists(value) && defined[value], "value ", value, " is used undefined"); };

  for (const TensorType& type : graph.values) {
    require(is_known(type.dtype), "the graph has an unknown element type");
    require(std::ranges::all_of(type.shape, [](int64_t size) { return size >= 0; }), type, " has a negative size");
  }
  for (const GraphInput& input : graph.inputs) define(input.value);
  for (const Op& op : graph.ops) {
    validate_args(op, graph.scalar_inputs);
    require(op.module < std::ssize(graph.modules), op.name, " belongs to a module that does not exist");
    for (const ValueId value : op.inputs) {
      if (value != kNoValue) use(value);
    }
    for (const ValueId value : op.outputs) {
      if (value != kNoValue) define(value);
    }
  }
  for (const GraphOutput& output : graph.outputs) use(output.value);
  for (const GraphInput& input : graph.inputs) {
    if (input.successor < 0) continue;
    require(input.successor < std::ssize(graph.outputs) &&
                graph.values[graph.outputs[input.successor].value] == graph.values[input.value],
            "input ", input.value, " has a successor of another type");
  }
}

}  // namespace meshwright
