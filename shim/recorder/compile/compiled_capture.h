#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include "shim/recorder/tape/capture.h"

// Captures captures from tensors, and replays them on tensors, for the torch.compile back end.
namespace meshwright {

// Calls with the same numbers record the same capture. There are none if something must see each op.
Ints describe_capture_inputs(const std::vector<at::Tensor>& inputs);

struct RandomState {
  static RandomState of_default_generator();
  void install() const;

  uint64_t seed = 0;
  uint64_t offset = 0;
};

// Puts the default generator in a state, and afterwards back.
class BorrowedGenerator {
 public:
  explicit BorrowedGenerator(const RandomState& state) { state.install(); }
  BorrowedGenerator(const BorrowedGenerator&) = delete;
  BorrowedGenerator& operator=(const BorrowedGenerator&) = delete;
  ~BorrowedGenerator() { before_.install(); }

 private:
  RandomState before_ = RandomState::of_default_generator();
};

// What one replay leaves for its backward pass. It holds its values as storages would.
struct SavedValues {
  SavedValues() = default;
  SavedValues(const SavedValues&) = delete;
  SavedValues& operator=(const SavedValues&) = delete;
  ~SavedValues();

  void keep(int slot, const ValuePtr& value);
  std::vector<ValuePtr> by_slot(int slot_count) const;

  std::vector<std::pair<int, ValuePtr>> values;
  RandomState random_state;  // Before the keys were drawn.
  Ints keys;
  Site caller;
};

// A capture, with the tensors at its two ends. To capture one, call `begin`, run the graph on the stand-ins that it
// gives, and call `finish`. Whatever happens, call `end`.
class CompiledCapture {
 public:
  using Tensors = std::vector<at::Tensor>;

  CompiledCapture();
  CompiledCapture(const CompiledCapture&) = delete;
  CompiledCapture& operator=(const CompiledCapture&) = delete;
  ~CompiledCapture();

  // `inputs` must have been described. `forward` is given for a backward capture, whose results may be undefined.
  Tensors begin(const Tensors& inputs, const CompiledCapture* forward);
  void finish(const Tensors& stand_ins, const Tensors& results);
  void end();
  // Call it once only autograd holds any of the capture's tensors. Inputs are kept too, for `saved_inputs`.
  void note_saved();

  // For each input, whether the capture writes to its storage or returns a view of it.
  std::vector<bool> needs_storages() const;

  // `inputs` must have just been described, and as those of the capture were. A forward capture fills `saved` unless it
  // is null, and a backward capture reads it.
  Tensors replay(const Tensors& inputs, SavedValues* saved) const;
  // New tensors that are as the inputs of a replay were.
  Tensors saved_inputs(const SavedValues& saved) const;

 private:
  class OpenWriter;
  struct Contents {
    size_t bytes = 0;
    GeometryPtr base;
    int slot = Capture::kNoSlot;

    c10::Storage new_storage() const;
    void fill(Tape& tape, const at::Tensor& tensor, const std::vector<ValuePtr>& values) const;
  };
  struct View {
    size_t storage = 0;
    GeometryPtr geometry;  // Null for an undefined tensor.
  };

  Contents contents_of(const at::Tensor& tensor);
  // The first tensor over each new storage becomes its owner, whose version the others share.
  at::Tensor tensor_for(const View& view, Tensors& owners) const;
  Tensors inputs_over(const std::vector<ValuePtr>& values) const;

  CaptureWriter writer_;
  std::unique_ptr<OpenWriter> open_;
  bool is_backward_ = false;
  std::vector<Contents> storages_;  // One for each input as it comes in, and then those that results bring.
  std::vector<View> inputs_;
  std::vector<View> results_;
  std::vector<int64_t> stand_in_cells_;
  std::vector<std::pair<size_t, Contents>> writes_;  // By input.
  std::vector<size_t> new_versions_;                 // The inputs whose writes autograd must know of.
  std::vector<int> saved_slots_;
};

}  // namespace meshwright
