#pragma once

#include <iosfwd>
#include <map>

#include "comm/control/metrics.h"
#include "launch/report/job_report.h"

namespace meshwright {

// Tells a terminal how the job is getting on, in whole lines, so that they mix well with the script's own.
class Progress {
 public:
  Progress(EventLoop& loop, JobReport& job_report, std::ostream* terminal);

  // Once in a job, it may give the start of the notice that the script is the bottleneck. The script adds the cause.
  std::optional<std::string> hear(const Message& message);

 private:
  using Clock = std::chrono::steady_clock;
  // A rank's steps in a row in which it has waited for the script longer than it has run.
  struct Hunger {
    double step_idle = 0;
    double step_running = 0;
    int64_t steps = 0;
    double idle = 0;
    double running = 0;
    int64_t input_bytes_before = 0;
    int64_t input_bytes = 0;
  };

  std::optional<std::string> note_hunger(int rank, const wire::DoneT& done);
  void tick();
  void show_training();

  JobReport& job_report_;
  std::ostream* terminal_;
  std::optional<Clock::time_point> planning_since_;
  bool told_of_planning_ = false;
  Clock::time_point next_line_ = Clock::now();
  std::chrono::seconds between_lines_{1};
  std::vector<RankTotals> shown_;
  std::map<int, Hunger> hunger_;
  bool told_of_hunger_ = false;
  Subscription ticks_;
};

}  // namespace meshwright
