#pragma once

#include "shim/recorder/tape/undo.h"

namespace meshwright {

// Holds what has been recorded and not yet run, and decides where to cut it. An op whose results are all dropped
// before a cut is never run. One thread at a time may use it.
class Tape {
 public:
  // Bounds what reads may keep on the workers of a forward pass that is still open. It is told how much there is, and
  // whether a backward pass may follow.
  using Budget = std::function<int64_t(int64_t wanted_bytes, bool under_autograd)>;

  // Returns the number of the first node whose run may still fail.
  using Run = std::function<int64_t(Cut)>;
  // The runs that a failure has made void, with their recipes restored.
  struct Retraction {
    Versions versions;
    std::vector<std::shared_ptr<Node>> steps;
    int64_t settled = 0;            // As a Run returns it.
    std::optional<int64_t> failed;  // The node, unless the run was refused.
  };

  // `input_room` is what inputs that the script is done with may take on the workers.
  Tape(Run run, Budget budget, int64_t input_room)
      : run_(std::move(run)), budget_(std::move(budget)), input_room_(input_room) {}

  // Numbers the node, and links it with the values that it makes. Null values are skipped. A node without any is a
  // check, and always runs.
  void append(const std::shared_ptr<Node>& node, const std::vector<ValuePtr>& outputs);
  // After the node that it is the result of, if any.
  void assign(Cell& cell, ValuePtr value, const GeometryPtr& base, WriteLog::Kind kind);
  // As the WriteLog's.
  void note_rebinding(Cell& cell, Geometry view, Cell& heir, int64_t offset) {
    writes_.add_rebinding(cell, std::move(view), heir, offset, next_sequence_ - 1);
  }
  // Cuts if the tape has grown too long, or holds too much input data.
  void limit_length();
  // Whether that, or the next backward pass, may cut.
  bool may_cut_soon() const { return is_long() || is_due_for_weighing() || !marked_.empty(); }

  // Makes `value` resident, if it is pending.
  void compute(const ValuePtr& value);
  // Computes everything that is held, deferred values included.
  void flush();

  // What is live at the end of a backward pass becomes a segment if another pass follows, so that a loop of passes
  // repeats one segment.
  void end_backward();
  void begin_backward();
  // The script calls a model, from outside any other and without gradients. Returns whether it is in a loop of such
  // passes that nothing has cut, as a sampler is that never reads. The tape should then be flushed.
  bool begin_inference(const void* model);
  // An optimizer's step begins, which ends with the next flush. Returns the number of its first node.
  int64_t begin_update();

  void put_back(const Retraction& retraction);
  // For a run that was refused and put back: a place at which it can be cut in two so that either part needs less for
  // its inputs.
  std::optional<int64_t> find_seam(const Retraction& refused) const;
  void cut_at_seam(int64_t seam);
  // Gives up what has been put back. Storages get the values that they had when the op failed, or before the step that
  // was refused, and what depends on that op or step fails too. Returns the number of the first node that is undone.
  int64_t abandon(const Retraction& retraction, const RunFailure& failure);

 private:
  struct Stretch {
    int64_t begin = 0;
    int64_t end = INT64_MAX;
  };

  bool is_long() const;
  bool is_due_for_weighing() const { return input_bytes_since_cut_ >= weighed_bytes_ + input_room_; }
  void restart_counts();
  // The bytes of inputs that a cut before that node would be done with, less those that it would have to keep.
  int64_t gain_of_cut(int64_t sequence) const;
  int64_t start_of_refused(const Retraction& refused) const;
  void sweep_pending();
  std::vector<ValuePtr> held(bool with_deferred) const;
  // Without `required`, every output is kept. With it, other activations are kept only while they fit.
  void cut(std::vector<ValuePtr> roots, std::optional<const Value*> required, int64_t complete_before);
  int64_t room_for_activations(const std::vector<ValuePtr>& roots);

  Run run_;
  Budget budget_;
  int64_t input_room_;
  WriteLog writes_;
  std::deque<Stretch> updates_;
  int64_t settled_ = 0;  // No node before it can fail or be undone.
  std::vector<std::weak_ptr<Value>> pending_;
  std::vector<std::shared_ptr<Node>> checks_;
  std::vector<std::weak_ptr<Value>> marked_;
  std::vector<std::weak_ptr<Value>> kept_activations_;
  int64_t next_sequence_ = 0;
  int64_t forward_start_ = 0;  // The first node after the last backward pass.
  // The last pass without gradients, and how many like it have come in a row with no other cut between them.
  struct {
    const void* model = nullptr;
    int64_t start = 0;
    int64_t passes = 0;
  } inference_;
  int64_t nodes_since_cut_ = 0;
  int64_t input_bytes_since_cut_ = 0;
  int64_t weighed_bytes_ = 0;  // Of those, when a cut was last found to gain too little.
};

}  // namespace meshwright
