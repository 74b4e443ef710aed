#pragma once

#include <array>
#include <chrono>

namespace meshwright {

// Adds up where the planner's own time goes.
class Stopwatch {
 public:
  enum Part : uint8_t { kAnalysis, kSearch, kStages, kLowering, kVerification };
  static constexpr std::array kNames = {"analysis", "search", "stages", "lowering", "verification"};

  // Gives `part` the time since the last call.
  void lap(Part part) {
    const Clock::time_point now = Clock::now();
    seconds.at(part) += std::chrono::duration<double>(now - last_).count();
    last_ = now;
  }

  std::array<double, kNames.size()> seconds{};

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_ = Clock::now();
};

}  // namespace meshwright
