#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>

namespace meshwright {

// What the script's process has spent its last few steps on, line by line. Any thread may use it.
class ScriptTimes {
 public:
  using Clock = std::chrono::steady_clock;
  enum class Cause : uint8_t { kReads, kNewPlans, kRecording, kInputs, kOwnCode };
  struct Line {
    const std::string* file = nullptr;  // It is never freed. Null if the line is not known.
    int number = 0;

    auto operator<=>(const Line&) const = default;
  };

  static ScriptTimes& of_process();

  // Each of these accounts for the time since the last. Here a short time is recording, and a long one went to
  // `earlier`, before the line.
  void reach(Line line, Cause earlier = Cause::kOwnCode);
  void charge(Cause cause, Line line);
  // So much of the time that is charged next has had this cause instead.
  void set_aside(Cause cause, Clock::duration time);
  void end_step();

  // The largest causes with their lines and shares, and what helps against the first.
  std::string explain(bool loads_on_nodes) const;

 private:
  struct Place {
    Line line;
    bool before = false;

    auto operator<=>(const Place&) const = default;
  };
  using Times = std::map<std::pair<Cause, Place>, Clock::duration>;

  void add(Cause cause, Place place, Clock::time_point now);

  mutable std::mutex mutex_;
  Clock::time_point last_ = Clock::now();
  std::map<Cause, Clock::duration> aside_;
  Times earlier_;
  Times latest_;
  Clock::time_point latest_since_ = last_;
  int latest_steps_ = 0;
};

}  // namespace meshwright
