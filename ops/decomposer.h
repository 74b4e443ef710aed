#pragma once

#include "ops/definition.h"
#include "ops/graph_builder.h"

namespace meshwright {

// Spells an op that hides a sum as ops that show it, so that their rules can split it.
class Decomposer : public GraphBuilder {
 public:
  explicit Decomposer(Graph& graph) : GraphBuilder(graph), built_(graph) {}

  // By the op's definition. The graph holds the ops before it.
  Replacement replace(const Op& op);

  // The op that gives `value`, if it is of that kind.
  template <class Typed>
  std::optional<Op> maker(ValueId value) {
    const Op* op = find_maker(value);
    return op != nullptr && ops::is<Typed>(*op) ? std::optional(*op) : std::nullopt;
  }

  ValueId unary(const char* name, ValueId x) { return emit(name, {TensorArg{}}, {x}, type(x)); }
  ValueId binary(const char* name, ValueId x, ValueId y) {
    return emit(name, {TensorArg{}, TensorArg{}}, {x, y}, type(x));
  }
  ValueId divide(ValueId x, double by) { return emit("aten::div.Scalar", {TensorArg{}, by}, {x}, type(x)); }
  ValueId full(int64_t number, const TensorType& result);
  ValueId count_to(int64_t end);
  // They keep the reduced dimensions, with size 1. An empty list means all.
  ValueId sum(ValueId x, const Ints& dims);
  ValueId maximum(ValueId x, const Ints& dims);
  ValueId shaped_as(ValueId x, ValueId model) { return cast(reshape(x, type(model).shape), type(model).dtype); }
  // Appends the op with results of its own, and gives those.
  std::vector<ValueId> copy_of(Op op);

 private:
  const Op* find_maker(ValueId value);
  TensorType reduced(ValueId x, const Ints& dims) const;

  const Graph& built_;
  std::vector<int> makers_;  // By value.
  size_t seen_ = 0;          // Ops.
};

// For a decomposition that holds only if the first input has real elements, and at least one.
OpDefinition::Decomposition of_reals(OpDefinition::Decomposition decompose);

// Sums of 16-bit floats would overflow or lose their small terms.
inline DType accumulator(DType dtype) { return item_size(dtype) == 2 ? DType::kFloat32 : dtype; }

}  // namespace meshwright
