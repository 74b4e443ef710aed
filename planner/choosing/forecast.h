#pragma once

#include <optional>

#include "autoparallel/cost/cost_model.h"

namespace meshwright {

// Seconds, as a mean over the stages. They add up to the time of a run.
struct TimeSpent {
  double computing = 0;
  double communicating = 0;  // Packing, driving links, and waiting for the stage's own collectives.
  double idle = 0;           // Waiting for other stages.
  double script = 0;         // Recording, sending inputs and reading results.

  double total() const { return computing + communicating + idle + script; }
};

struct Forecast {
  struct OfStage {
    int64_t sent_bytes = 0;
    double computing_seconds = 0;
  };

  TimeSpent time;
  std::vector<OfStage> stages;  // For the rank with the largest share.
};

// A stretch of time in which a stage does one kind of thing, for one micro-batch.
struct Interval {
  enum class Kind : uint8_t { kForward, kBackward, kCommunicating };

  Kind kind = Kind::kForward;
  int micro_batch = 0;
  double start = 0;
  double end = 0;
};

// Plays a plan through, with a clock for each stage, lane and link. Nothing if its stages would wait for each other.
// `intervals` gets those of each stage.
std::optional<Forecast> forecast(const Plan& plan, const CostModel& costs,
                                 std::vector<std::vector<Interval>>* intervals = nullptr);

// What a run would lose for each time that the link's transfers took as long again.
double seconds_on_link(const Plan& plan, const Hardware& hardware, Link Hardware::*link);

}  // namespace meshwright
