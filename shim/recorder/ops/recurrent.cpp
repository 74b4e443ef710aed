// LSTM and GRU layers on sequences of one length. PyTorch's general form multiplies each position's input by itself.
// Here one matmul serves all positions, and so does one for each of its gradients.
#include <ATen/ops/_thnn_fused_gru_cell.h>
#include <ATen/ops/_thnn_fused_lstm_cell.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>

#include "shim/recorder/ops/registration.h"

namespace meshwright {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Optional = const std::optional<Tensor>&;

Tensor biased(const Tensor& gates, Optional bias) { return bias && bias->defined() ? gates.add(*bias) : gates; }

// The last result of each cell is the workspace of a fused backward, which autograd now has no use for.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                                             Optional input_bias, Optional hidden_bias) {
  const std::vector<Tensor> gates = biased(input, input_bias).add(biased(hidden, hidden_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid().mul(cell).add(gates[0].sigmoid().mul(gates[2].tanh()));
  return {gates[3].sigmoid().mul(next.tanh()), next, at::empty({0}, input.options())};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input, const Tensor& hidden, const Tensor& state, Optional input_bias,
                                    Optional hidden_bias) {
  const std::vector<Tensor> x = biased(input, input_bias).chunk(3, 1);
  const std::vector<Tensor> h = biased(hidden, hidden_bias).chunk(3, 1);
  const Tensor candidate = x[2].add(x[0].add(h[0]).sigmoid().mul(h[2])).tanh();
  return {state.sub(candidate).mul(x[1].add(h[1]).sigmoid()).add(candidate), at::empty({0}, input.options())};
}

// Of one layer in one direction. Those that it lacks are undefined.
struct Weights {
  Weights(at::TensorList all, bool has_biases) : input(all[0]), hidden(all[1]) {
    if (has_biases) std::tie(input_bias, hidden_bias) = std::pair(all[2], all[3]);
    if (all.size() % 2 == 1) projection = all.back();
  }

  Tensor input;
  Tensor hidden;
  Tensor input_bias;
  Tensor hidden_bias;
  Tensor projection;
};

// Their cells go through the dispatcher, for autocast.
struct Lstm {
  static Tensor input_bias(const Weights& weights) {
    return weights.input_bias.defined() ? weights.input_bias.add(weights.hidden_bias) : Tensor();
  }

  static Tensors advance(const Tensor& input, const Tensors& state, const Weights& weights) {
    const auto [output, cell, unused] =
        at::_thnn_fused_lstm_cell(input, at::linear(state[0], weights.hidden), state[1]);
    return {weights.projection.defined() ? at::linear(output, weights.projection) : output, cell};
  }
};

struct Gru {
  static Tensor input_bias(const Weights& weights) { return weights.input_bias; }

  static Tensors advance(const Tensor& input, const Tensors& state, const Weights& weights) {
    const Tensor hidden = at::linear(state[0], weights.hidden, weights.hidden_bias);
    return {std::get<0>(at::_thnn_fused_gru_cell(input, hidden, state[0]))};
  }
};

// Gives the outputs, and then each part of the last states.
template <class Cell>
Tensors run_layers(const Tensor& input, at::TensorList first_states, at::TensorList parameters, bool has_biases,
                   int64_t layers, double dropout, bool training, bool bidirectional, bool batch_first) {
  const int64_t directions = bidirectional ? 2 : 1;
  const int64_t time = batch_first ? 1 : 0;
  const int64_t length = input.size(time);
  TORCH_CHECK(length > 0, "Expected sequence length to be larger than 0 in RNN");
  TORCH_CHECK(layers > 0 && std::ssize(parameters) >= layers * directions * (has_biases ? 4 : 2),
              "got an incorrect number of RNN parameters");
  const int64_t each = std::ssize(parameters) / (layers * directions);
  std::vector<Tensors> last_states(first_states.size());
  Tensor sequence = input;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (layer > 0 && training && dropout > 0) sequence = at::dropout(sequence, dropout, true);
    Tensors halves;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t index = layer * directions + direction;
      const Weights weights(parameters.slice(index * each, each), has_biases);
      Tensors positions = at::linear(sequence, weights.input, Cell::input_bias(weights)).unbind(time);
      Tensors state;
      for (const Tensor& part : first_states) state.push_back(part[index]);
      for (int64_t step = 0; step < length; ++step) {
        Tensor& position = positions[direction == 0 ? step : length - 1 - step];
        state = Cell::advance(position, state, weights);
        position = state[0];
      }
      for (size_t part = 0; part < state.size(); ++part) last_states[part].push_back(state[part]);
      halves.push_back(at::stack(positions));
    }
    // As on other devices, the outputs lie position by position.
    sequence = bidirectional ? at::cat(halves, 2) : halves[0];
    if (batch_first) sequence = sequence.transpose(0, 1);
  }
  Tensors results = {sequence};
  for (const Tensors& parts : last_states) results.push_back(at::stack(parts));
  return results;
}

std::tuple<Tensor, Tensor, Tensor> lstm(const Tensor& input, at::TensorList states, at::TensorList parameters,
                                        bool has_biases, int64_t layers, double dropout, bool training,
                                        bool bidirectional, bool batch_first) {
  TORCH_CHECK(states.size() == 2, "lstm expects two hidden states");
  const Tensors results =
      run_layers<Lstm>(input, states, parameters, has_biases, layers, dropout, training, bidirectional, batch_first);
  return {results[0], results[1], results[2]};
}

std::tuple<Tensor, Tensor> gru(const Tensor& input, const Tensor& state, at::TensorList parameters, bool has_biases,
                               int64_t layers, double dropout, bool training, bool bidirectional, bool batch_first) {
  const Tensors results =
      run_layers<Gru>(input, state, parameters, has_biases, layers, dropout, training, bidirectional, batch_first);
  return {results[0], results[1]};
}

}  // namespace

void register_recurrent_layers(torch::Library& kernels, torch::Library& autograd) {
  for (torch::Library* library : {&kernels, &autograd}) {
    library->impl("_thnn_fused_lstm_cell", lstm_cell);
    library->impl("_thnn_fused_gru_cell", gru_cell);
    library->impl("lstm.input", lstm);
    library->impl("gru.input", gru);
  }
}

}  // namespace meshwright
