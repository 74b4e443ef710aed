#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// When each of a draft's values is needed on the device, and which are best kept off it in between.
class Absences {
 public:
  // `successors` are by input, as in GraphInput.
  Absences(const Draft& draft, const std::vector<int>& successors);

  // The most that a rank of the stage would hold with nothing offloaded. It is an estimate, as no block is laid out.
  int64_t peak_bytes(size_t stage) const;
  // The value is never on the device as a whole.
  void remove(BufferId owner);
  // It is offloaded, with the value that it replaces or that replaces it.
  void choose(BufferId owner);
  // Chooses those that cost the fewest copies, until the stage never holds more. Says whether that could be done.
  bool lower_to(size_t stage, int64_t bytes);

  // These hold whatever has since become of the draft.
  bool is_chosen(BufferId owner) const { return values_[owner].chosen; }
  // How many of its absences have ended by that task. None begins before `settled_at`.
  int returns_by(BufferId owner, int task) const;
  // The task after which the buffer is whole. -1 for an input.
  int settled_at(BufferId buffer) const { return settled_[buffer]; }
  // Its conversion begins as soon as its source is there, and not where it stands.
  static bool begins_early(const Draft::Task& task) { return task.communicates() && !task.just_in_time; }

 private:
  struct Span {
    int begin = 0;
    int end = 0;
  };
  struct Value {
    std::vector<int> uses;
    int needed_until = -1;  // By what begins as soon as it can.
    Span life;
    std::vector<Span> absences;
    std::vector<int> returns;
    int64_t bytes = 0;
    double copies = 0;  // For each byte, in a run.
    BufferId partner = kNoValue;
    bool chosen = false;
  };

  void note_uses();
  void find_absences(BufferId owner, bool is_input, bool outlives_uses);
  std::vector<int64_t> changes_in(size_t stage) const;

  const Draft& draft_;
  std::vector<int> makers_;
  std::vector<int> settled_ = makers_;
  std::vector<BufferId> owners_;
  std::vector<int> clock_;     // By task: how many kernels have run, with a loop as one.
  std::vector<Value> values_;  // By buffer, for those that own their memory.
};

}  // namespace meshwright
