#pragma once

#include <deque>

#include "shim/recorder/tape/cut.h"

// What the tape needs to go back to before a run that has failed. None of it keeps a value alive, so it costs the
// workers no memory and changes no segment.
namespace meshwright {

// The values that going back has met or made again.
using Versions = std::map<Value::Id, ValuePtr>;

// A cut, for as long as its run may fail.
class Undo {
 public:
  // Takes the cut's segment and its steps' notes.
  explicit Undo(Cut& cut);

  const Segment& segment() const { return segment_; }
  const StepNote& note(int step) const { return notes_.at(step); }
  int64_t complete_before() const { return complete_before_; }
  // Gives the outputs their recipes back, and returns the steps. An input that is no longer there is looked up in
  // `versions`, or else made again, and so is given by `inputs` without contents.
  std::vector<std::shared_ptr<Node>> restore(Versions& versions, std::vector<ValuePtr>& inputs) const;

 private:
  struct Input {
    std::weak_ptr<Value> value;
    Value::Id id;
    bool tainted = false;
  };

  Segment segment_;
  std::vector<StepNote> notes_;
  std::vector<Input> inputs_;
  std::vector<std::weak_ptr<Value>> outputs_;
  std::vector<Scalar> scalars_;
  MathMode math_;
  int64_t complete_before_;
};

// The writes that have replaced a storage's value. A write's time is the number of the last node before it.
class WriteLog {
 public:
  enum class Kind : uint8_t {
    kOp,
    kCopy,  // The storage shares another's value.
  };

  // Before the write.
  void add(Cell& cell, int64_t time, Kind kind);
  // The tensor at `offset` in `heir` takes the place of the one that is `view` of `cell`, as in `p.data = p - step`.
  void add_rebinding(Cell& cell, Geometry view, Cell& heir, int64_t offset, int64_t time);
  void forget_before(int64_t time);
  // Gives the storages that are older than `time` the values that they had then. A later copy of a sound value stays,
  // as does a write whose earlier value is lost. Heirs that were computed since get their forerunners.
  void undo_from(int64_t time, const Versions& versions);

 private:
  struct Write {
    std::weak_ptr<Cell> cell;
    int64_t cell_id = 0;
    int64_t time = 0;
    Kind kind = Kind::kOp;
    std::weak_ptr<Value> earlier;
    Value::Id earlier_id;
    GeometryPtr earlier_base;
  };

  struct Rebinding {
    int64_t time = 0;
    int64_t cell_id = 0;
    Geometry view;
    std::weak_ptr<Cell> heir;
    int64_t heir_id = 0;
    int64_t offset = 0;
  };

  void find_forerunners(int64_t time, const Versions& versions);

  std::deque<Write> writes_;
  std::deque<Rebinding> rebindings_;
};

}  // namespace meshwright
