#pragma once

#include <deque>
#include <optional>
#include <set>

#include "ir/step_trace.h"

namespace meshwright {

// Notices when a script's segments begin to repeat. A lap is the runs up to one that updates weights, and a step is the
// fewest laps that have just come twice in a row: one for most scripts, two for a GAN.
class StepFinder {
 public:
  // `sources` has, for each of the segment's inputs, the port at which its value was last seen.
  void note_run(int64_t segment, int plan, const std::vector<StepTrace::Port>& sources);
  // Gives each step once.
  std::optional<StepTrace> end_lap();
  void give_again() { given_.clear(); }
  // The last lap as a step, though it has not repeated.
  std::optional<StepTrace> last_lap() const;
  // The segment will not come again under that number, so no step has it.
  void forget(int64_t segment);
  int64_t laps() const { return laps_ended_; }

 private:
  using Outline = std::vector<std::pair<int64_t, int64_t>>;  // Segments and their runs.
  struct Lap {
    std::vector<StepTrace::Entry> segments;
    std::set<StepTrace::Link> links;

    void add(const StepTrace::Entry& entry);
    Outline outline() const;
    StepTrace trace() const;
  };

  Lap current_;
  std::deque<Lap> recent_;
  std::set<Outline> given_;
  int64_t laps_ended_ = 0;
};

}  // namespace meshwright
