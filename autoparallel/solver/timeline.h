#pragma once

#include <functional>
#include "autoparallel/solver/solver.h"

namespace meshwright::solver {

// The moments at which a problem's limit could be passed. Choices that fit at these fit at all times.
struct Timeline {
  struct Span {
    int from = 0;  // In moments.
    int until = 0;
    int64_t least = 0;  // Of the amounts of the allowed choices.
    int64_t most = 0;

    bool matters() const { return from < until && least < most; }
  };

  Timeline(const std::vector<ChoiceProblem::Usage>& usages, int64_t limit,
           const std::function<bool(int node, int choice)>& allowed);

  std::vector<Span> spans;    // By usage.
  std::vector<int64_t> room;  // By moment: what is left of the limit when every usage takes its least.
};

// By how much each moment passes the limit, with changes and queries over ranges in logarithmic time.
class Profile {
 public:
  explicit Profile(const std::vector<int64_t>& excess);
  static Profile with_room(std::vector<int64_t> room);

  void add(int from, int until, int64_t amount);
  int64_t peak() const { return peaks_[1]; }
  int64_t peak(int from, int until) const;

 private:
  void refresh_above(int cell);

  // A binary tree with the moments as its leaves. A cell's peak counts what was added to it and below, but not above.
  int leaves_;
  std::vector<int64_t> peaks_;
  std::vector<int64_t> added_;
};

}  // namespace meshwright::solver
