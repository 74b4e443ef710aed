#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "ir/graph.h"

namespace meshwright {

// Appends ops to a graph. Views that change nothing are left out, and views that repeat or chain are merged.
class GraphBuilder {
 public:
  explicit GraphBuilder(Graph& graph) : graph_(graph) {}

  // By value: appending an op moves the graph's types.
  TensorType type(ValueId value) const { return graph_.values[value]; }
  // Ops appended from now on belong to this recorded call.
  void set_origin(int origin, int module = -1, bool backward = false);

  ValueId add_value(TensorType type) { return graph_.add_value(std::move(type)); }
  void append(Op op);
  ValueId emit(OpName name, std::vector<Arg> args, std::vector<ValueId> inputs, TensorType result);

  ValueId reshape(ValueId value, const Shape& shape);
  ValueId permute(ValueId value, Ints order);
  // Broadcasts as PyTorch does, adding leading dimensions where needed.
  ValueId expand(ValueId value, const Shape& shape);
  ValueId slice(ValueId value, int64_t dim, int64_t start, int64_t length, int64_t step);
  ValueId cast(ValueId value, DType dtype);

 private:
  ValueId view(const char* name, ValueId value, std::vector<Arg> args, const Ints& detail, TensorType result);

  Graph& graph_;
  int origin_ = -1;
  int module_ = -1;
  bool backward_ = false;
  std::map<std::tuple<const char*, ValueId, Ints, Shape>, ValueId> views_;
  std::map<ValueId, ValueId> reshaped_from_;
  std::map<ValueId, std::pair<ValueId, Ints>> permuted_from_;
};

// Drops the ops that no output depends on, except those without results, which exist to check something.
void remove_dead_ops(Graph& graph);

}  // namespace meshwright
