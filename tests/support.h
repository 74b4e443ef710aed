#pragma once

#include <gmock/gmock.h>

#include <algorithm>

#include "ops/graph_builder.h"

namespace meshwright {

inline auto fails_with(const std::string& text) { return testing::ThrowsMessage<Error>(testing::HasSubstr(text)); }

// Builds single-precision graphs by hand.
class Sketch {
 public:
  Sketch() : builder(graph) {}

  ValueId input(Shape shape, bool weight = false) {
    const ValueId value = graph.add_value({DType::kFloat32, std::move(shape)});
    graph.inputs.push_back({value, GraphInput::Source::kUpload, weight, weight});
    return value;
  }
  ValueId weight(Shape shape) { return input(std::move(shape), true); }
  ValueId transpose(ValueId x) { return builder.permute(x, {1, 0}); }
  ValueId relu(ValueId x) { return builder.emit("aten::relu", {TensorArg{}}, {x}, builder.type(x)); }
  ValueId matmul(ValueId a, ValueId b) {
    const Shape shape = {builder.type(a).shape[0], builder.type(b).shape[1]};
    return builder.emit("aten::mm", {TensorArg{}, TensorArg{}}, {a, b}, {DType::kFloat32, shape});
  }
  void output(ValueId value) { graph.outputs.push_back({value}); }
  // Subtracts `gradient` from the weight, in place.
  void update(ValueId weight, ValueId gradient) {
    GraphInput& input = *std::ranges::find(graph.inputs, weight, &GraphInput::value);
    input.kept = false;
    input.successor = static_cast<int>(graph.outputs.size());
    const std::vector<Arg> args = {TensorArg{}, TensorArg{}, 1.0};
    graph.outputs.push_back({builder.emit("aten::sub_.Tensor", args, {weight, gradient}, builder.type(weight)), true});
  }

  Graph graph;
  GraphBuilder builder;
};

// One training step of `layers` square layers, with the output standing in for its own gradient. Layer n is the
// module blocks.n.linear.
inline Graph training_step(int64_t rows, int64_t width, int layers = 2) {
  Sketch sketch;
  std::vector<ValueId> weights;
  std::vector<ValueId> activations = {sketch.input({rows, width})};
  for (int layer = 0; layer < layers; ++layer) {
    sketch.graph.modules.push_back({concat("blocks.", layer, ".linear")});
    sketch.builder.set_origin(-1, layer);
    weights.push_back(sketch.weight({width, width}));
    activations.push_back(sketch.relu(sketch.matmul(activations.back(), weights.back())));
  }
  ValueId gradient = activations.back();
  std::vector<ValueId> weight_gradients(layers);
  for (int layer = layers - 1; layer >= 0; --layer) {
    sketch.builder.set_origin(-1, layer, true);
    weight_gradients[layer] = sketch.matmul(sketch.transpose(activations[layer]), gradient);
    if (layer > 0) gradient = sketch.matmul(gradient, sketch.transpose(weights[layer]));
  }
  sketch.builder.set_origin(-1);
  for (int layer = 0; layer < layers; ++layer) sketch.update(weights[layer], weight_gradients[layer]);
  return sketch.graph;
}

}  // namespace meshwright
