#pragma once

#include "shim/recorder/cut.h"

namespace meshwright {

// Holds what has been recorded and not yet run, and decides where to cut it. An op whose results are all dropped
// before a cut is never run. One thread at a time may use it.
class Tape {
 public:
  // Bounds what reads may keep on the workers of a forward pass that is still open. It is told how much there is, and
  // whether a backward pass may follow.
  using Budget = std::function<int64_t(int64_t wanted_bytes, bool under_autograd)>;

  Tape(std::function<void(Cut)> run, Budget budget) : run_(std::move(run)), budget_(std::move(budget)) {}

  // Numbers the node, and links it with the values that it makes. Null values are skipped. A node without any is a
  // check, and always runs.
  void append(const std::shared_ptr<Node>& node, const std::vector<ValuePtr>& outputs);
  // Cuts if the tape has grown too long, or holds too much input data.
  void limit_length();
  // Whether that, or the next backward pass, may cut.
  bool may_cut_soon() const { return is_long() || !marked_.empty(); }

  // Makes `value` resident, if it is pending.
  void compute(const ValuePtr& value);
  // Computes everything that is held, deferred values included.
  void flush();

  // What is live at the end of a backward pass becomes a segment if another pass follows, so that a loop of passes
  // repeats one segment.
  void end_backward();
  void begin_backward();

 private:
  bool is_long() const;
  std::vector<ValuePtr> held(bool with_deferred) const;
  // Without `required`, every output is kept. With it, other activations are kept only while they fit.
  void cut(std::vector<ValuePtr> roots, std::optional<const Value*> required);
  int64_t room_for_activations(const std::vector<ValuePtr>& roots);

  std::function<void(Cut)> run_;
  Budget budget_;
  std::vector<std::weak_ptr<Value>> pending_;
  std::vector<std::shared_ptr<Node>> checks_;
  std::vector<std::weak_ptr<Value>> marked_;
  std::vector<std::weak_ptr<Value>> kept_activations_;
  int64_t next_sequence_ = 0;
  int64_t forward_start_ = 0;  // The first node after the last backward pass.
  int64_t nodes_since_cut_ = 0;
  int64_t input_bytes_since_cut_ = 0;
};

}  // namespace meshwright
