#include "launch/report/progress.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "launch/report/figures.h"

namespace meshwright {
namespace {

constexpr std::chrono::seconds kLongestBetweenLines{30};
constexpr std::chrono::milliseconds kUnremarkablePlanning{500};
constexpr int64_t kHungrySteps = 10;
constexpr double kHungrySeconds = 3;

std::string share(double part, double whole) { return concat(std::lround(100 * part / std::max(whole, 1e-9)), '%'); }

}  // namespace

Progress::Progress(EventLoop& loop, JobReport& job_report, std::ostream* terminal)
    : job_report_(job_report), terminal_(terminal) {
  if (terminal != nullptr) ticks_ = loop.every(kTick, [this] { tick(); });
}

std::optional<std::string> Progress::hear(const Message& message) {
  if (const auto* done = message.as<wire::DoneT>()) return note_hunger(message.rank(), *done);
  const auto* planning = message.as<wire::PlanningT>();
  if (planning == nullptr) return std::nullopt;
  if (planning->done && std::exchange(told_of_planning_, false)) {
    const std::chrono::duration<double> taken = Clock::now() - planning_since_.value();
    *terminal_ << concat("meshwright: planned in ", seconds_text(taken.count()), '\n');
  }
  planning_since_ = planning->done ? std::nullopt : std::optional(Clock::now());
  return std::nullopt;
}

std::optional<std::string> Progress::note_hunger(int rank, const wire::DoneT& done) {
  Hunger& own = hunger_[rank];
  own.step_idle += done.idle_seconds;
  own.step_running += done.seconds;
  if (!done.ends_step || told_of_hunger_) return std::nullopt;
  // A new worker counts from nothing.
  if (own.step_idle <= own.step_running || std::exchange(own.input_bytes, done.input_bytes) > done.input_bytes) {
    own = {.input_bytes_before = done.input_bytes};
    return std::nullopt;
  }
  ++own.steps;
  // One long pause, as for a checkpoint, counts only as a slow step.
  own.idle += std::min(std::exchange(own.step_idle, 0), kHungrySeconds / 3);
  own.running += std::exchange(own.step_running, 0);
  if (own.steps < kHungrySteps || own.idle < kHungrySeconds) return std::nullopt;
  double bytes = 0;
  for (int other = 0; other < job_report_.ranks(); ++other) {
    if (hunger_[other].steps < kHungrySteps) return std::nullopt;
    bytes += static_cast<double>(hunger_[other].input_bytes - hunger_[other].input_bytes_before);
  }
  told_of_hunger_ = true;
  return concat("the script is the bottleneck: the workers wait for it at least ",
                share(own.idle, own.idle + own.running), " of the time, and get ",
                bytes_text(bytes / static_cast<double>(own.steps)), " of input a step. More devices will not help.");
}

void Progress::tick() {
  // A write to a terminal that has been stopped would stop the heartbeats too.
  if (pollfd room{STDERR_FILENO, POLLOUT}; poll(&room, 1, 0) != 1) return;
  if (planning_since_ && Clock::now() - *planning_since_ > kUnremarkablePlanning &&
      !std::exchange(told_of_planning_, true))
    *terminal_ << "meshwright: planning...\n";
  if (Clock::now() >= next_line_) show_training();
}

void Progress::show_training() {
  const std::vector<RankTotals> totals = job_report_.totals();
  if (totals.empty()) return;
  // The first steps plan, and prepare kernels.
  if (shown_.size() != totals.size() || shown_[0].steps < 2) shown_ = totals;
  const int64_t steps = totals[0].steps - shown_[0].steps;
  if (steps <= 0) return;
  double seconds = 0;
  double idle = 0;
  double waiting = 0;
  int64_t peak = 0;
  for (size_t rank = 0; rank < totals.size(); ++rank) {
    idle += totals[rank].idle_seconds - shown_[rank].idle_seconds;
    waiting += totals[rank].waiting_seconds - shown_[rank].waiting_seconds;
    seconds += totals[rank].running_seconds - shown_[rank].running_seconds;
    peak = std::max(peak, totals[rank].peak_bytes);
  }
  seconds += idle;
  *terminal_ << concat("meshwright: step ", totals[0].steps, ", ",
                       seconds_text(seconds / static_cast<double>(steps * std::ssize(totals))), " a step, ",
                       bytes_text(static_cast<double>(peak)), " a device, waiting ", share(idle, seconds),
                       " for the script and ", share(waiting, seconds), " for the network\n");
  shown_ = totals;
  between_lines_ = std::min(2 * between_lines_, kLongestBetweenLines);
  next_line_ = Clock::now() + between_lines_;
}

}  // namespace meshwright
