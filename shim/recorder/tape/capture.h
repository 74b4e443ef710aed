#pragma once

#include <unordered_map>

#include "shim/recorder/tape/tape.h"

namespace meshwright {

// What a compiled graph records for inputs of some metadata, ready to go on the tape any number of times. Each of its
// values has a slot, and each of its random keys a number. A backward capture counts both on from its forward
// capture's.
struct Capture {
  static constexpr int kNoSlot = -1;

  struct Output {
    int slot = kNoSlot;
    GeometryPtr geometry;
  };
  struct Step {
    CallPtr call;
    std::vector<int> inputs;
    std::vector<Output> outputs;
    std::vector<Scalar> scalars;
    std::vector<std::pair<size_t, size_t>> draws;  // A place among the scalars, and the key that goes there.
    Site site;
    Scope scope;
    MathMode math;
    bool under_autograd = false;
  };

  // Fills in the slots of all that the capture makes. `caller` stands in for the lines that its steps lack.
  void replay(Tape& tape, std::vector<ValuePtr>& values, const std::vector<int64_t>& keys, const Site& caller,
              bool differentiable) const;

  std::vector<std::pair<Output, Upload>> uploads;  // Constants that the graph made on the CPU.
  std::vector<Step> steps;
  int slot_count = 0;
  size_t key_count = 0;
};

// While one is open, its thread's ops go into a capture instead of onto the tape, and their results are never computed.
// It throws for whatever a replay could not repeat.
class CaptureWriter {
 public:
  // Null unless this thread has one open.
  static CaptureWriter* current();

  // `forward` is given for a backward capture, and must be closed.
  void open(const CaptureWriter* forward);
  void close();

  int add_input(const ValuePtr& value);
  void add_step(const Node& node, const std::vector<ValuePtr>& outputs);
  // A key that the forward capture drew, and that a checkpoint draws again, keeps its number.
  void note_key(int64_t key);
  // The cell must have been made while this writer or its forward one was open.
  void check(const Cell& cell) const;
  int slot_of(const ValuePtr& value);

  const Capture& capture() const { return capture_; }
  // Those whose values a storage still holds.
  std::vector<int> held_slots() const;

 private:
  Capture capture_;
  std::vector<ValuePtr> values_;  // By slot.
  std::unordered_map<const Value*, int> slots_;
  std::unordered_map<int64_t, size_t> keys_;
  std::vector<std::pair<int64_t, int64_t>> cell_ids_;  // Half-open ranges.
};

}  // namespace meshwright
